"""The built-in models as subjects, each with the laws that it claims. They are untrained."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import Tensor

from compnets.engine.law import Law
from compnets.laws import Equivariant, Functorial, Live, Passthrough
from compnets.models import CCT, DECODERS, TRACKERS, CFormer, LoopDecoder
from compnets.subjects.inputs import tokens
from compnets.subjects.subject import Subject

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


def _with_edges_turned(model: CFormer, x: Tensor) -> Tensor:
    with model.turned(range(0, 24, 3)):
        logits: Tensor = model(x)
    return logits


# Which way an edge is drawn is a convention, so a model's output should not depend on it.
_ORIENTATION = Passthrough(reference=_with_edges_turned, any_weights=True, name="orientation-independent")


def _cformers() -> Iterator[tuple[str, Subject]]:
    """Small, with ListOps's 16 tokens and 10 classes. Each claims what the paper claims of C-Former."""
    channels = ("channels-alive", "channels-separate", "channels-orthogonal")
    claimed = (*channels, "batch-independent", "padding-invariant", _ORIENTATION)
    subject = partial(Subject, channels=CFormer.channels, roles={"mask": "keep"})
    for version in ("v1", "v1.5", "v3"):
        make = partial(CFormer, 16, 10, version=version, size="tiny")
        yield f"cformer-{version}", subject(make, tokens(16), laws=claimed)
    make = partial(CFormer, 16, 10, size="tiny", split="orthogonal", positions=False)
    symmetry = Equivariant(_moved_in_tiles, elements=[[1, 2, 3, 4, 5, 0], [0, 5, 4, 3, 2, 1]])
    laws = (*claimed, symmetry)
    yield "cformer-orthogonal", subject(make, tokens(16, multiple_of=6), laws=laws)


def _moved_in_tiles(x: Tensor, order: list[int]) -> Tensor:
    return x.view(len(x), -1, 6)[:, :, order].flatten(1, 2)


def cct_subject(model: CCT | Callable[[], CCT], *, fresh: bool = True) -> Subject:
    start = [Passthrough(reference=_bypassed)] if fresh else []
    laws: list[Law | str] = ["causal", "batch-independent", "deterministic", *start]
    return Subject(model, tokens(model.vocab if isinstance(model, CCT) else 256), laws=laws)


def _bypassed(model: CCT, x: Tensor) -> Tensor:
    with model.bypassing():
        logits: Tensor = model(x)
    return logits


TINY_CCTS: dict[str, Callable[[], CCT]] = {"cct-tiny": CCT, "cct-tiny-unmasked": partial(CCT, causal=False)}
BUILT_INS = dict((*_decoders(), *_trackers(), *_cformers())) | {
    name: cct_subject(make) for name, make in TINY_CCTS.items()
}
