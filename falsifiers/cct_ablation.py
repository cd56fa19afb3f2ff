"""Does CCT's graph layer, GT-Full, lower GPT-2's loss, and does it do so without reading later text?

The paper's own runs take days on a GPU, and are made at `paper` scale alone. Our questions fine-tune GPT-2's
top two layers for one short pass. Their figures are the paper's ratios of perplexity, in nats a token. The
paper states no mask for the graph, so both readings are run.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from compnets.protocols import Claim, Condition, Experiment, Findings, Interval, Room, paired_interval
from falsifiers import _cct_paper
from falsifiers._cct_paper import CONDITIONS, E1, E2, GPT2
from falsifiers._cct_top import Arm, Recipe
from falsifiers._conditions import changed
from falsifiers._data import real_file
from falsifiers._rows import by_seed, one

PROPERTIES = "cct"

ALONE, CAUSAL, UNMASKED = "top layers alone", "with causal GT-Full", "with unmasked GT-Full"
CONTROL = (
    "causal GT-Full alone, layers frozen"  # it must wake from passthrough, and find a gain that is there
)
ARMS = {
    ALONE: Arm(),
    CAUSAL: Arm(scorer=True, causal=True),
    UNMASKED: Arm(scorer=True, causal=False),
    CONTROL: Arm(causal=True, trains_layers=False),
}

GAIN = math.log(23.72 / 21.27)  # GT-Full's own share, in Table 6
EVAL_ONLY_DROP = math.log(26.26 / 23.22)  # Table 9
_SMALL_GAIN = 0.01
_SEEDS_ON_GPT2 = 2  # each takes over half an hour on a CPU core


def runs(scale: str) -> dict[str, Experiment]:
    steps, seeds = (4, 1) if scale == "smoke" else (200, 3)
    stand_in = Recipe(None, (), (), context=16, most_steps=steps, scored_windows=32, positions=8)
    studies = {"stand-in": stand_in.experiment(ARMS, seeds)}
    head, valid = (real_file(f"wikitext/wiki.{part}.raw") for part in ("train.head1MB", "valid"))
    if scale not in ("smoke", "quick") and head and valid:
        studies["top-layers"] = Recipe(GPT2, (head,), (valid,)).experiment(ARMS, _SEEDS_ON_GPT2)
    if scale == "paper":
        studies["whole"] = _cct_paper.experiment()
    return studies


def _conditions(run: Findings) -> list[Condition]:
    steps = run.rows[0]["steps"]
    ours = {
        "model": "GPT-2 Small, frozen but for its top two layers. Each of those is followed by the causal "
        "scorer and GT-Full, and there is no other part. There is no dropout.",
        "data": f"{steps * 1024:,.0f} tokens from the start of WikiText's training split.",
        "budget": f"One pass of {steps:.0f} steps of 4 × 256 tokens, in one phase, at 100 times the paper's "
        f"rates, and {run.config['seeds']} seeds. The arms are not trained to convergence.",
        "metric": "Nats a token, on windows spread over the validation split. The loss from prefixes adds "
        "the mean gap at 256 of their tokens a seed.",
        "baselines": "The same two layers, fine-tuned alone. The trivial baseline is GPT-2 as it was, and "
        "the positive control is what causal GT-Full gains over that when nothing else is trained.",
    }
    return [changed(c.what, c.paper, ours[c.what]) if c.what in ours else c for c in CONDITIONS]


def _losses(arm: str, run: Findings, column: str = "teacher_forced") -> list[float]:
    return by_seed(run, column, arm=arm)


def _gain(arm: str, run: Findings, column: str = "teacher_forced") -> Interval:
    return paired_interval(_losses(ALONE, run, column), _losses(arm, run, column))


def _rise(arm: str, column: str, run: Findings) -> Interval:
    """Of one arm's loss in `column`, over its teacher-forced loss after training."""
    return paired_interval(_losses(arm, run, column), _losses(arm, run))


def _question(name: str, statement: str, measure: Callable[..., Any], figure: float, **more: Any) -> Claim:
    """The paper has one seed and so no error bars. A quarter of each figure is allowed for that."""
    usual: dict[str, Any] = {
        "margin": round(figure / 4, 3),
        "competence": partial(_rise, CAUSAL, "start"),
        "positive_control": partial(_rise, CONTROL, "start"),
        "room": lambda run: Room(trivial=max(_losses(ALONE, run, "start")), ceiling=0),
        "conditions": _conditions,
        "command": "python -m falsifiers cct-ablation --scale desk",
    }
    figure = round(figure, 3)
    return Claim(
        name, statement, kind="question", needs=["top-layers"], measure=measure, figure=figure, **usual | more
    )


def _perplexity(arm: str, run: Findings) -> float:
    return float(one(run.rows, arm=arm)["perplexity"])


def _of_the_paper(reading: str) -> list[Claim]:
    usual: dict[str, Any] = {
        "needs": ["whole"],
        "source": "Table 6",
        "conditions": CONDITIONS,
        "command": "python -m falsifiers cct-ablation --scale paper --gpu",
    }
    return [
        Claim(
            f"perplexity-21.27-{reading}",
            f"Around GPT-2, 215,000 steps on WikiText-103 reach perplexity 21.27 (GT-Full {reading})",
            headline="With a graph layer and other parts added, GPT-2 reaches perplexity 21.27 on "
            "WikiText-103" * (reading == "causal"),
            measure=partial(_perplexity, reading),
            figure=21.27,
            margin=0.5,
            direction="at most",
            **usual,
        ),
        *(
            Claim(
                f"{name}-{reading}",
                f"That is {figure} points better than {rival} (GT-Full {reading})",
                measure=lambda run, over=over: _perplexity(over, run) - _perplexity(reading, run),
                figure=figure,
                margin=round(figure / 4, 2),
                **usual,
            )
            for name, over, rival, figure in (
                ("gain", E1, "GPT-2 fine-tuned alone", 2.92),
                ("geometry", E2, "CCT retrained without GT-Full", 2.45),
            )
        ),
    ]


def _table(runs: dict[str, Findings]) -> list[dict[str, Any]]:
    shown = (
        "arm",
        "trained_parameters",
        "start",
        "teacher_forced",
        "low",
        "high",
        "from_prefix",
        "graph_bypassed",
    )
    return (
        [{key: row[key] for key in shown} for row in runs["top-layers"].rows] if "top-layers" in runs else []
    )


TABLES = {"Each arm's loss on held-out text, in nats a token": _table}

CLAIMS = [
    *_of_the_paper(_cct_paper.CAUSAL),
    *_of_the_paper(_cct_paper.UNMASKED),
    _question(
        "top-gain-causal",
        "In one short pass that trains GPT-2's top two layers, do the scorer and causal GT-Full gain the "
        "0.109 nats a token that Table 6 credits to GT-Full?",
        *(partial(_gain, CAUSAL), GAIN),
        headline="In a short fine-tuning of GPT-2's top two layers, do the graph layer and an extra "
        "attention head together gain the paper's 0.109 nats a token, if they see no later text?",
    ),
    _question(
        "top-gain-unmasked",
        "In that pass, do the scorer and unmasked GT-Full gain that much, scored teacher-forced?",
        *(partial(_gain, UNMASKED), GAIN),
        headline="Do they if the graph layer may see later text, which the paper does not rule out?",
    ),
    _question(
        "top-gain-unmasked-from-prefixes",
        "Do they, when each token is scored from its prefix alone?",
        *(partial(_gain, UNMASKED, column="from_prefix"), GAIN),
    ),
    _question(
        "top-any-gain-causal",
        "Do the scorer and causal GT-Full gain anything in that pass, by 0.01 nats a token or more?",
        *(partial(_gain, CAUSAL), _SMALL_GAIN),
        margin=0,
    ),
    _question(
        "top-eval-only-causal",
        "After that pass, does bypassing causal GT-Full cost Table 9's 0.123 nats a token?",
        *(partial(_rise, CAUSAL, "graph_bypassed"), EVAL_ONLY_DROP),
    ),
    _question(
        "top-unmasked-leaks",
        "After that pass, does unmasked GT-Full lose 0.01 nats a token or more when later text is withheld?",
        *(partial(_rise, UNMASKED, "from_prefix"), _SMALL_GAIN),
        margin=0,
    ),
    *(
        Claim(
            f"causal-agrees-{run}",
            f"Around {backbone}, a causal arm's two losses of a token differ by at most 1e-3 on average",
            kind="guarantee",
            needs=[run],
            measure=lambda run: max(max(_losses(arm, run, "apart")) for arm in ARMS if arm != UNMASKED),
            figure=1e-3,
            direction="at most",
        )
        for run, backbone in (("top-layers", "GPT-2"), ("stand-in", "a small random GPT"))
    ),
]
