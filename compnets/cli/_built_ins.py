"""The built-in models as subjects, each with the laws that it claims. They are untrained."""

from collections.abc import Iterator
from functools import partial

from compnets.laws import Functorial, Live
from compnets.laws._engine.inputs import tokens
from compnets.laws._engine.law import Law
from compnets.laws._engine.subject import Subject
from compnets.models import DECODERS, TRACKERS, LoopDecoder

_SOUND = ("batch-independent", "live", "device-agnostic")
# A strict functor leaves the 2-cells no part in decoding.
_COMPILED: tuple[Law | str, ...] = (
    Functorial(exact=True),
    "causal",
    "batch-independent",
    Live(ignore="cells.*"),
    "device-agnostic",
)
_COVERED_ONLY = ("cover", "transformer-wc", "transport-attention")


def compiled_subject(decoder: LoopDecoder) -> Subject:
    return Subject(decoder, tokens(2 * len(decoder.generators)), laws=_COMPILED)


def _decoders() -> Iterator[tuple[str, Subject]]:
    laws = {"transport": _COMPILED, "homotopy": _COMPILED, "segment-masked": ("functorial", *_SOUND[::2])}
    for space in ("torus", "wedge", "klein"):
        for name, factory in DECODERS.items():
            if not (space == "wedge" and name in _COVERED_ONLY) and (
                space == "klein" or name != "frame-flipping"
            ):
                yield (
                    f"{space}-{name}",
                    Subject(partial(factory, space), tokens(4), laws=laws.get(name, _SOUND)),
                )


def _trackers() -> Iterator[tuple[str, Subject]]:
    """Sized for S3xS3."""
    for name, factory in TRACKERS.items():
        laws = ("causal", *_SOUND, *(() if "transformer" in name else ("streaming",)))
        yield name, Subject(partial(factory, 4, 36), tokens(4), laws=laws)


BUILT_INS = dict((*_decoders(), *_trackers()))
