"""One module an experiment: its runs at each scale, its controls and its claims. Run `python -m falsifiers`.

Each module has `PROPERTIES`, the pytest marker of the suites that its models must pass first;
`runs(scale)`, which names the studies to run; and `CLAIMS`. It may add `TABLES` for docs/verdicts.md.
"""

from importlib import import_module
from types import ModuleType

_NAMES = (
    "loop-decoders",
    "two-cell",
    "resampling",
    "held-out-pair",
    "baseline-competence",
    "projection-temperature",
    "clean-split",
    "s5-stress",
    "cformer-tasks",
    "cformer-channels",
    "cct-ablation",
    "ablation-controls",
)

FALSIFIERS = {name: import_module(f"falsifiers.{name.replace('-', '_')}") for name in _NAMES}

PAPERS = {  # by the marker of their properties
    "loops": "Functorial architectures",
    "tracker": "Held-out pairs",
    "cformer": "C-Former",
    "cct": "Cognitive Categorical Transformer",
}


def paper_of(module: ModuleType) -> str:
    """Empty for an experiment that tests the harness itself."""
    return PAPERS.get(getattr(module, "PROPERTIES", ""), "")
