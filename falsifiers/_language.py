"""What the CCT experiments share: the model, the text and the recipe at each scale."""

from dataclasses import dataclass, replace
from functools import cache

from compnets import CompnetsError
from compnets.models import CCT, SmallGPT
from compnets.protocols import PhasedTraining
from compnets.tasks import Corpus
from falsifiers._data import real_file

GPT2 = "openai-community/gpt2"


@dataclass(frozen=True)
class Scale:
    width: int | None  # of a backbone from scratch; without one it is GPT-2
    layers: int
    recipe: PhasedTraining
    seeds: int = 3

    def model(self, *, causal: bool = True) -> CCT:
        if self.width is None:
            return CCT.pretrained(GPT2, causal=causal)
        return CCT(SmallGPT(width=self.width, layers=self.layers), causal=causal)


def _from_scratch(steps: int, batch_size: int, context: int, lr: float, windows: int) -> PhasedTraining:
    recipe = PhasedTraining(steps=steps, batch_size=batch_size, context=context, validation_windows=windows)
    return replace(
        recipe, lr=lr, backbone_lr=lr, embedding_lr=lr, clip=1.0, validate_every=max(steps // 10, 1)
    )


SCALES = {
    "smoke": Scale(16, 1, _from_scratch(7, 4, 8, 5e-3, 4), seeds=1),
    "quick": Scale(32, 2, _from_scratch(350, 16, 32, 1e-2, 128)),
    "large": Scale(256, 4, _from_scratch(2000, 64, 128, 1.5e-3, 512)),
    "paper": Scale(None, 12, PhasedTraining()),
}


@cache
def texts(scale: str) -> tuple[Corpus, Corpus]:
    """Training and held-out text: WikiText where `COMPNETS_DATA` has it, or else Python's help topics."""
    small = () if scale == "paper" else ("wikitext/wiki.train.head1MB.raw",)
    names = ("wikitext/wiki.train.raw", *small)
    training, held_out = (
        real_file(*(names[::-1] if scale == "quick" else names)),
        real_file("wikitext/wiki.valid.raw"),
    )
    if training and held_out and scale != "smoke":
        tokenizer = SCALES[scale].model().tokenizer
        return Corpus(training, tokenizer=tokenizer), Corpus(held_out, tokenizer=tokenizer)
    if scale == "paper":
        raise CompnetsError(
            "the paper's scale needs WikiText-103: "
            "put wiki.train.raw and wiki.valid.raw in $COMPNETS_DATA/wikitext"
        )
    topics = Corpus()
    return topics.split(len(topics) // 10)
