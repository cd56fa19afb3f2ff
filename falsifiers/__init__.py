"""One module an experiment: its runs at each scale, its controls and its claims. Run `python -m falsifiers`.

Each module has `PROPERTIES`, the pytest marker of the suites that its models must pass first;
`runs(scale)`, which names the studies to run; and `CLAIMS`.
"""

from falsifiers import (
    ablation_controls,
    baseline_competence,
    held_out_pair,
    projection_temperature,
    s5_stress,
)

FALSIFIERS = {
    module.__name__.removeprefix("falsifiers.").replace("_", "-"): module
    for module in (held_out_pair, baseline_competence, projection_temperature, s5_stress, ablation_controls)
}
