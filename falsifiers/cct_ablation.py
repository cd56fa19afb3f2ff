"""Which part of CCT earns its gain? Every arm runs the seven phases, and scores are nats a token.

The arm `baseline` is the paper's E1, `without geometry` is E2, and `without precision` is the run that the
paper leaves open. A gain of 0.129 nats is the paper's 24.19 against 21.27.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from compnets.models import CCT
from compnets.protocols import (
    Ablation,
    Cell,
    Claim,
    Component,
    Experiment,
    Findings,
    Interval,
    PhasedTraining,
    paired_interval,
)
from compnets.tasks import Corpus
from falsifiers._language import SCALES, Scale, texts
from falsifiers._rows import Results, averaged, by_seed, difference, interval, one, seed_rows, select, share

PROPERTIES = "cct"

MARGIN = 0.01
_PARTS = {
    **{name: CCT.components[name] for name in ("geometry", "precision", "scorer", "memory", "top-down")},
    "self-model": "top.[sdc]*",  # with the dashboard and the concordance gate, through which it acts
}
_CONSISTENCY = ("sheaf", "adjunction", "curvature")


class Scored(nn.Module):
    """Each window's loss. GPT-2's logits for a whole test set would not fit in memory."""

    def __init__(self, model: CCT) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        logits = self.model(tokens)[:, :-1].float()
        return nn.functional.cross_entropy(logits.mT, tokens[:, 1:], reduction="none").mean(1)


class Plain(nn.Module):
    """A per-token MLP with a component's parameter count, which also starts at passthrough."""

    def __init__(self, width: int, parameters: int) -> None:
        super().__init__()
        hidden = round((parameters - width) / (2 * width + 1))
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)
        nn.init.zeros_(self.down.weight)
        nn.init.zeros_(self.down.bias)

    def forward(self, hidden: Tensor, trace: object) -> Tensor:
        change: Tensor = self.down(self.up(nn.functional.layer_norm(hidden, hidden.shape[-1:])).relu())
        return hidden + change


def _control(scale: Scale) -> Scored:
    model = scale.model()
    width = model.tiers()["embeddings"][0].shape[1]
    for holder in (*model.layers, model.top):
        for name, part in list(holder.named_children()):
            if count := sum(p.numel() for p in part.parameters()):
                setattr(holder, name, Plain(width, count))
    return Scored(model)


@torch.no_grad()
def _loss(model: CCT, windows: Tensor, device: torch.device) -> float:
    return float(
        torch.cat([Scored(model)(x.to(device)) for x in windows.split(1 + 1024 // windows.shape[1])]).mean()
    )


def _fit(
    recipe: PhasedTraining, windows: Tensor, cell: Cell, scored: Scored, batch: Callable[[int], Any]
) -> Any:
    def without_geometry() -> dict[str, float]:
        with scored.model.bypassing("geometry"):
            return {"geometry_bypassed": _loss(scored.model, windows, cell.device)}

    more = without_geometry if cell.arm == "full" else dict
    return recipe.fit(cell, scored.model, lambda step: batch(step)[0], windows, more)


def _windows(scale: str) -> tuple[Tensor, Tensor]:
    """Those that choose each phase's best weights, and others for the score."""
    recipe = SCALES[scale].recipe
    windows = texts(scale)[1].windows(recipe.context)[: 5 * recipe.validation_windows]
    return windows[: len(windows) // 5], windows[len(windows) // 5 :]


def _sample(text: Corpus, context: int, count: int) -> tuple[Tensor, Tensor]:
    tokens = text.sample(count, context)
    return tokens, tokens


def _mean(losses: Tensor, targets: Tensor) -> Tensor:
    return losses.mean()


def _ablation(scale: str, causal: bool, parts: list[str]) -> Ablation:
    sizes, (validation, test) = SCALES[scale], _windows(scale)
    counts = test[:, 1:].unique(return_counts=True)[1]
    return Ablation(
        model=lambda: Scored(sizes.model(causal=causal)),
        components={name: Component(f"model.{_PARTS[name]}", "identity") for name in parts},
        train=partial(_sample, texts(scale)[0], sizes.recipe.context),
        test=(test, test),
        fit=partial(_fit, sizes.recipe, validation),
        loss=_mean,
        metric=_mean,
        higher_is_better=False,
        trivial_score=float(torch.special.entr(counts / counts.sum()).sum()),
        margin=MARGIN,
        steps=sizes.recipe.steps,
        batch_size=sizes.recipe.batch_size,
        test_size=64,
        seeds=sizes.seeds,
        alone=True,
        control=causal and partial(_control, sizes),
    )


def _single(
    scale: Scale, causal: bool, text: Corpus, windows: tuple[Tensor, Tensor], cell: Cell
) -> dict[str, Any]:
    model, recipe = scale.model(causal=causal), scale.recipe
    recipe.fit(cell, model, lambda step: text.sample(recipe.batch_size, recipe.context), windows[0])
    return {"score": _loss(model, windows[1], cell.device)}


def _summary(results: Results) -> Findings:
    seeds = seed_rows(results, "arm")
    return Findings(
        "passed", "Every arm was trained.", averaged(seeds, ["arm"], "score"), tables={"seeds": seeds}
    )


def runs(scale: str) -> dict[str, Ablation | Experiment]:
    sizes, text, found = SCALES[scale], texts(scale)[0], dict[str, Ablation | Experiment]()
    config = {"recipe": asdict(sizes.recipe), "text": text.digest()}
    if scale == "paper":  # as in the paper: one seed, chosen and scored on the whole validation split
        whole = (texts(scale)[1].windows(sizes.recipe.context),) * 2
        arms = {
            name: partial(_single, sizes, name == "causal", text, whole) for name in ("causal", "unmasked")
        }
        found["headline"] = Experiment("headline", arms, _summary, seeds=1, first_seed=42, config=config)
    found["causal"] = _ablation(scale, True, list(_PARTS))
    if scale != "smoke":
        found["unmasked"] = _ablation(scale, False, ["geometry", "precision"])
        recipes = {"none": sizes.recipe} | {
            name: replace(sizes.recipe, losses={name: 0.1}) for name in _CONSISTENCY
        }
        arms = {
            n: partial(_single, replace(sizes, recipe=r), True, text, _windows(scale))
            for n, r in recipes.items()
        }
        found["consistency"] = Experiment(
            "consistency losses", arms, _summary, seeds=sizes.seeds, config=config
        )
    return found


def _gain(over: str, run: Findings, arm: str = "full") -> Interval | None:
    sound = all(row["ok"] for row in run.tables.get("audit", ()) if row["component"] is None)
    return difference(run, "score", {"arm": over}, {"arm": arm}) if sound else None


def _over_e1(unmasked: Findings, causal: Findings) -> Interval:
    """E1 has no GT-Full, so the two ablations share it, with its seeds' weights and data."""
    return paired_interval(by_seed(causal, "score", arm="baseline"), by_seed(unmasked, "score", arm="full"))


def _dependence(run: Findings) -> Interval | None:
    return interval(one(run.rows, component="geometry", measure="learned dependence"), "effect")


def _compounding(run: Findings) -> Interval:
    def drops(phase: str) -> list[float]:
        rows = select(run.tables["measured"], arm="full", phase=phase)
        return list({row["seed"]: row["geometry_bypassed"] - row["loss"] for row in rows}.values())

    return paired_interval(drops("extended"), drops("top-down"))


def _conditioning(run: Findings) -> Interval:
    def gains(over: str, arm: str) -> list[float]:
        return [
            a - b
            for a, b in zip(by_seed(run, "score", arm=over), by_seed(run, "score", arm=arm), strict=True)
        ]

    return paired_interval(gains("without precision", "full"), gains("baseline", "only precision"))


def _on_both(
    name: str, statement: str, measure: Callable[..., Any], figure: float, margin: float = 0
) -> list[Claim]:
    return [
        Claim(
            f"{name}-{run}",
            f"{statement} ({run} GT-Full)",
            needs=[run],
            measure=measure,
            figure=figure,
            margin=margin,
        )
        for run in ("causal", "unmasked")
    ]


def _on_causal(name: str, statement: str, measure: Callable[..., Any], figure: float, **more: Any) -> Claim:
    return Claim(name, statement, measure=measure, figure=figure, **{"needs": ["causal"], **more})


CLAIMS = [
    *(
        Claim(
            f"perplexity-21.27-{arm}",
            f"Around GPT-2, 215,000 steps on WikiText-103 reach perplexity 21.27 ({arm} GT-Full)",
            needs=["headline"],
            measure=partial(lambda arm, run: math.exp(one(run.rows, arm=arm)["score"]), arm),
            figure=21.27,
            margin=0.5,
            direction="at most",
            command="python -m falsifiers cct-ablation --scale paper --gpu",
        )
        for arm in ("causal", "unmasked")
    ),
    _on_causal(
        "gain-causal",
        "CCT beats E1 by 0.129 nats (causal GT-Full)",
        partial(_gain, "baseline"),
        0.129,
        margin=0.03,
    ),
    _on_causal(
        "gain-unmasked",
        "CCT beats E1 by 0.129 nats (unmasked GT-Full)",
        _over_e1,
        0.129,
        margin=0.03,
        needs=["unmasked", "causal"],
    ),
    *_on_both("geometry", "CCT beats E2 by 0.109 nats", partial(_gain, "without geometry"), 0.109, 0.03),
    _on_causal(
        "geometry-share", "GT-Full earns 84% of the gain", partial(share, "geometry"), 0.84, margin=0.15
    ),
    *_on_both(
        "eval-only-overstates",
        "Bypassing GT-Full in eval costs more than retraining without it",
        _dependence,
        MARGIN,
    ),
    *_on_both("compounding", "That cost grows during extended training", _compounding, MARGIN),
    *_on_both(
        "precision", "Precision weighting adds 0.064 nats", partial(_gain, "without precision"), 0.064, 0.03
    ),
    _on_causal(
        "precision-needs-geometry", "It adds more in the full model than alone", _conditioning, MARGIN
    ),
    _on_causal(
        "beats-control",
        "CCT beats plain MLPs with its parameters and schedule",
        partial(_gain, "control"),
        MARGIN,
    ),
    *(
        _on_causal(
            f"{name}-alone",
            f"On its own, {name} beats E1",
            partial(_gain, "baseline", arm=f"only {name}"),
            MARGIN,
        )
        for name in _PARTS
    ),
    *(
        _on_causal(
            f"{name}-loss-does-not-help",
            f"The {name} loss, at weight 0.1, gains at most 0.01 nats",
            partial(_gain, "none", arm=name),
            MARGIN,
            direction="at most",
            needs=["consistency"],
        )
        for name in _CONSISTENCY
    ),
    _on_causal(
        "arms-matched",
        "The arms share weights, data and steps, and the control has the full model's parameters",
        lambda run: all(row["ok"] for row in run.tables["audit"] if row["component"] is None),
        1,
        kind="guarantee",
    ),
]
