"""One module an experiment: its runs at each scale, its controls and its claims. Run `python -m falsifiers`.

Each module has `PROPERTIES`, the pytest marker of the suites that its models must pass first;
`runs(scale)`, which names the studies to run; and `CLAIMS`.
"""

from importlib import import_module

_NAMES = (
    "loop-decoders",
    "two-cell",
    "resampling",
    "held-out-pair",
    "baseline-competence",
    "projection-temperature",
    "s5-stress",
    "cformer-tasks",
    "cformer-ablation",
    "cformer-channels",
    "cct-leakage",
    "cct-ablation",
    "ablation-controls",
)

FALSIFIERS = {name: import_module(f"falsifiers.{name.replace('-', '_')}") for name in _NAMES}
