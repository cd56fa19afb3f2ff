"""The arms of CCT's ablation: each fine-tunes its seed's backbone, and is scored on held-out text."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from compnets.models import CCT
from compnets.protocols import Cell, Experiment, Findings, PhasedTraining, Plot, cosine, train, unigram_loss
from compnets.tasks import Corpus
from falsifiers._backbones import next_token_loss
from falsifiers._language import DISABLED, SCALES, Scale, ngram_loss, texts
from falsifiers._rows import Results, audit_table, averaged, seed_rows

_SCORED_A_VALIDATED = 8  # windows for the score, for each one that chooses a phase's best weights
_TOKENS_AT_ONCE = 2048
_E1_WARM_UP = 500 / 215_000  # Table 3
_SWEEP_SHARE = 0.25  # of the steps, for a consistency loss; the paper's sweeps were short too (Table 12)
_AUXILIARY_WEIGHT = 0.1


@dataclass(frozen=True)
class Arm:
    """`phases` is the paper's seven, `plain` its E1, and `sweep` a short run with GT-Full alone."""

    training: Literal["phases", "plain", "sweep"] = "phases"
    causal: bool = True
    without: tuple[str, ...] = ()
    stand_ins: bool = False  # plain MLPs in the place of the components
    consistency: tuple[str, ...] = ()  # auxiliary losses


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


def experiment(name: str, arms: Mapping[str, Arm], scale: str, *, as_the_paper: bool = False) -> Experiment:
    """`as_the_paper` has one seed, and both chooses and scores on the whole validation split."""
    sizes, (text, held_out) = SCALES[scale], texts(scale)
    validation = scored = held_out.windows(sizes.recipe.context)
    if not as_the_paper:  # spread over the text, and with no window in both
        count = sizes.recipe.validation_windows
        validation = validation[1::2][:: max(len(validation) // (2 * count), 1)][:count]
        count *= _SCORED_A_VALIDATED
        scored = scored[::2][:: max(len(scored) // (2 * count), 1)][:count]
    return Experiment(
        name,
        {title: partial(_run, arm, sizes, text, validation, scored) for title, arm in arms.items()},
        partial(_summary, arms, text, scored),
        seeds=1 if as_the_paper else sizes.seeds,
        first_seed=42 if as_the_paper else 0,
        config={"scale": asdict(sizes), "text": [text.name, text.digest()], "unit": text.unit},
    )


def _run(
    arm: Arm, scale: Scale, text: Corpus, validation: Tensor, scored: Tensor, cell: Cell
) -> dict[str, Any]:
    model = scale.model(text, cell.seed, cell.device, causal=arm.causal)
    weights = b"".join(p.detach().numpy().tobytes() for p in model.backbone.parameters())
    if arm.stand_ins:
        _replace_components(model)
    model.to(cell.device)
    recipe = replace(scale.recipe, without=(*DISABLED, *arm.without))

    def batch(step: int) -> Tensor:
        return text.sample(recipe.batch_size, recipe.context)

    def bypassed(windows: Tensor, *names: str) -> float:
        with model.bypassing(*names):
            return _teacher_forced(model, windows.to(cell.device))

    result: dict[str, Any] = {"backbone": hashlib.sha256(weights).hexdigest()[:16], "start": bypassed(scored)}
    if arm.training == "phases":
        history = recipe.fit(
            cell, model, batch, validation, lambda: {"geometry_bypassed": bypassed(validation, "geometry")}
        )
        result["geometry_bypassed"] = bypassed(scored, "geometry")
    else:
        history = _in_one_run(arm, recipe, cell, model, batch, validation.to(cell.device))
    counts = model.parameter_counts()
    return result | {
        "score": _teacher_forced(model, scored.to(cell.device)),
        "from_prefix": None if arm.causal else _from_prefixes(model, scored.to(cell.device)),
        "parameters": sum(counts[name] for name in ("backbone", *model.active)),
        "steps": history.steps,
        "data": history.checksum,
        "validations": [{"step": step, **row} for step, row in history.measured],
    }


def _in_one_run(
    arm: Arm, recipe: PhasedTraining, cell: Cell, model: CCT, batch: Any, validation: Tensor
) -> Any:
    """One warm-up and one cosine. Like a phase, it ends at the weights that validated best."""
    model.activate(["geometry"] if arm.training == "sweep" else [])
    steps = recipe.steps if arm.training == "plain" else max(round(_SWEEP_SHARE * recipe.steps), 1)
    rates = {"components": recipe.lr, "backbone": recipe.backbone_lr, "embeddings": recipe.embedding_lr}
    groups = [{"params": tier, "lr": rates[name]} for name, tier in model.tiers().items()]
    keeper, fall = _Best(model), cosine(steps, _E1_WARM_UP)

    def loss(keeper: _Best, tokens: Tensor) -> Tensor:
        if not arm.consistency:
            return next_token_loss(keeper.model, tokens)
        logits, _, terms = keeper.model.run(tokens, terms=arm.consistency)
        main = nn.functional.cross_entropy(logits[:, :-1].float().flatten(0, 1), tokens[:, 1:].flatten())
        return main + _AUXILIARY_WEIGHT * sum(values.mean() for values in terms.values())

    def validate(done: int) -> dict[str, Any] | None:
        if done % recipe.validate_every and done < steps:
            return None
        return {"phase": arm.training, "loss": keeper.offer(_teacher_forced(model, validation))}

    history = train(
        cell,
        keeper,
        batch,
        loss,
        steps=steps,
        optimizer=torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True),
        schedule=lambda step: recipe.floor + (1 - recipe.floor) * fall(step),
        clip=recipe.clip,
        mixed_precision=recipe.mixed_precision,
        measure=validate,
    )
    nn.utils.vector_to_parameters(keeper.weights, model.parameters())
    return history


class _Best(nn.Module):
    """A model beside its best weights so far, so that a checkpoint holds both."""

    weights: Tensor
    loss: Tensor

    def __init__(self, model: CCT) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("weights", nn.utils.parameters_to_vector(model.parameters()).detach())
        self.register_buffer("loss", torch.tensor(torch.inf))

    def offer(self, loss: float) -> float:
        if loss < self.loss:
            self.loss.fill_(loss)
            self.weights.copy_(nn.utils.parameters_to_vector(self.model.parameters()))
        return loss


def _replace_components(model: CCT) -> None:
    width = model.tiers()["embeddings"][0].shape[1]
    for holder in (*model.layers, model.top):
        for name, part in list(holder.named_children()):
            if count := sum(p.numel() for p in part.parameters()):
                setattr(holder, name, Plain(width, count))


@torch.no_grad()
def _teacher_forced(model: CCT, windows: Tensor) -> float:
    batches = windows.split(max(_TOKENS_AT_ONCE // windows.shape[1], 1))
    return float(sum(len(x) * next_token_loss(model.eval(), x) for x in batches) / len(windows))


@torch.no_grad()
def _from_prefixes(model: CCT, windows: Tensor) -> float:
    """The same loss, with the model never shown the token that it predicts, or any after it."""
    total = 0.0
    for x in windows.split(max(_TOKENS_AT_ONCE // windows.shape[1], 1)):
        for end in range(1, x.shape[1]):
            total += float(nn.functional.cross_entropy(model(x[:, :end])[:, -1], x[:, end], reduction="sum"))
    return total / windows[:, 1:].numel()


def _summary(arms: Mapping[str, Arm], text: Corpus, scored: Tensor, results: Results) -> Findings:
    seeds = seed_rows(results, "arm")
    baselines = {"unigram": unigram_loss(scored)}
    if text.unit == "byte":
        baselines["4-gram"] = ngram_loss(text, scored, 4)
    validations = [
        {"arm": arm, "seed": seed, **row}
        for arm, cells in results.items()
        for seed, cell in cells.items()
        for row in cell["validations"]
    ]
    alike = [row for row in seeds if arms[row["arm"]].training != "plain"]  # E1 has no phases to reseed it
    audit = audit_table(
        {
            "a seed's arms start from one backbone": (seeds, "backbone"),
            "a seed's arms take the same number of steps": (seeds, "steps"),
            "a seed's arms with one schedule see the same text in the same order": (alike, "data"),
        }
    )
    shown = [{key: row[key] for key in ("arm", "seed", "parameters", "start", "score")} for row in seeds]
    return Findings(
        "passed" if all(check["ok"] for check in audit) else "inconclusive",
        f"Every arm was fine-tuned from its seed's backbone. Scores are nats a {text.unit}.",
        averaged(shown, ["arm"], "score"),
        tables={
            "baselines": [{"baseline": name, "score": score} for name, score in baselines.items()],
            "audit": audit,
            "seeds": seeds,
            "curves": validations,
        },
        plots=[Plot("Loss on held-out text, with 95% intervals over seeds", "arm", "score")],
    )
