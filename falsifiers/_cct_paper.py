"""CCT's own experiment: 215,000 steps round GPT-2 on WikiText-103, for each of its arms, with seed 42."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from torch import Tensor

from compnets import CompnetsError
from compnets.models import CCT
from compnets.protocols import Cell, Condition, Experiment, Findings, PhasedTraining
from compnets.protocols.papers.language.phases import Phase
from compnets.protocols.papers.language.scoring import from_prefixes, teacher_forced
from compnets.tasks import Corpus
from falsifiers._conditions import changed, chosen, followed
from falsifiers._data import real_file
from falsifiers._rows import Results, seed_rows

GPT2 = "openai-community/gpt2"
RECIPE = PhasedTraining()
E1, E2, CAUSAL, UNMASKED = "GPT-2 alone", "without GT-Full", "causal", "unmasked"

_E1_WARM_UP = 500  # steps, in Table 3
_PREFIX_WINDOWS = 16  # scoring from prefixes takes a forward for each token

CONDITIONS: list[Condition] = [
    changed(
        "model",
        "GPT-2 Small, all of it trained, with every part in each of its 12 layers: 306M parameters, of which "
        "GT-Full has 82M. No mask is stated for GT-Full's graph.",
        "The parts as §4 describes them, which come to 184M in all and 27M for GT-Full. There is no cap of "
        "1,024 triangles. The graph is built both causally and unmasked.",
    ),
    followed("data", "WikiText-103's training split, in GPT-2's tokens."),
    followed("start", "Pretrained GPT-2 Small, with every part at passthrough."),
    changed(
        "budget",
        "215,000 steps of 4 × 256 tokens in seven phases, with AdamW at 1e-5 for the parts and 5e-7 for the "
        "backbone, falling to 1e-6, in float16. Seed 42.",
        "The same, but in bfloat16, and each rate falls to a tenth of its own peak, since 1e-6 is above the "
        "backbone's rate.",
    ),
    chosen("metric", "The best perplexity on the validation split.", "Per token, in windows of 256."),
    followed("baselines", "GPT-2 fine-tuned alone (E1), and CCT retrained without GT-Full (E2)."),
]


@dataclass(frozen=True, kw_only=True)
class _OnePhase(PhasedTraining):
    """E1 has one warm-up and one cosine, and activates nothing."""

    def _phases(self) -> list[Phase]:
        return [Phase("baseline", self.steps, min(_E1_WARM_UP, self.steps // 2), ())]


def experiment() -> Experiment:
    files = [real_file(f"wikitext/wiki.{part}.raw") for part in ("train", "valid")]
    if not (files[0] and files[1]):
        raise CompnetsError(
            "the paper's scale needs WikiText-103: put wiki.train.raw and wiki.valid.raw in "
            "$COMPNETS_DATA/wikitext"
        )
    tokenizer = CCT.pretrained(GPT2).tokenizer
    text, held_out = Corpus(files[0], tokenizer=tokenizer), Corpus(files[1], tokenizer=tokenizer)
    recipes: Mapping[str, PhasedTraining] = {
        E1: _OnePhase(**asdict(RECIPE)),
        E2: RECIPE.updated({"without": ("geometry",)}),
        CAUSAL: RECIPE,
        UNMASKED: RECIPE,
    }
    windows = held_out.windows(RECIPE.context)
    arms = {name: partial(_arm, GPT2, recipe, text, windows) for name, recipe in recipes.items()}
    config = {"recipe": asdict(RECIPE), "text": text.digest()}
    return Experiment("CCT's perplexity", arms, _summary, seeds=1, first_seed=42, config=config)


def _arm(backbone: str, recipe: PhasedTraining, text: Corpus, windows: Tensor, cell: Cell) -> dict[str, Any]:
    model = CCT.pretrained(backbone, causal=cell.arm != UNMASKED)
    recipe.fit(cell, model, lambda step: text.sample(recipe.batch_size, recipe.context), windows)
    few = windows[:_PREFIX_WINDOWS]
    return {
        "perplexity": math.exp(teacher_forced(model, windows).mean()),
        "prefix_gap": (from_prefixes(model, few) - teacher_forced(model, few)).mean().item(),
    }


def _summary(results: Results) -> Findings:
    return Findings("passed", "Every arm was trained by the paper's schedule.", seed_rows(results, "arm"))
