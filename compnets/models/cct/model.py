"""CCT as a whole. The backbone runs its own forward, and the components join it through hooks."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from compnets._support.errors import CompnetsError, require_count, unknown
from compnets.models.cct import files
from compnets.models.cct.backbone import SmallGPT
from compnets.models.cct.geometry import Geometry
from compnets.models.cct.memory import TIERS, Memory
from compnets.models.cct.prediction import PrecisionWeighted, TopDown
from compnets.models.cct.scorer import Scorer
from compnets.models.cct.self_model import NEEDS, Concordance, Dashboard, SelfModel
from compnets.models.cct.trace import Trace

_LOSSES = ("precision", "top-down", "self-model", "sheaf", "adjunction", "curvature")
_DIAGNOSTICS = ("mean curvature", *NEEDS)
_NARRATIVE = 128  # the paper's
_FULL_WIDTH = 256  # below it, the paper's memory and narrative would outweigh the backbone
_SMALL_TIERS = (8, 4, 16)


class Window(NamedTuple):
    logits: Tensor
    state: dict[str, Tensor]
    terms: dict[str, Tensor]  # one number a row for each loss or diagnostic that was asked for and is active


class CCT(nn.Module):
    """Maps [B, T] tokens to [B, T, vocab] logits. `backbone` is a `SmallGPT` or a `GPT2LMHeadModel`.

    Attention spans one `window`; a longer input goes on in further windows, which only memory and the
    narrative connect. `causal=False` is the literal reading of GT-Full, which sees future tokens.
    `tokenizer` is the JSON of a `tokenizers.Tokenizer`; without one, tokens are bytes.

    >>> model, tokens = CCT(SmallGPT(width=32)), torch.randint(256, (2, 8))
    >>> torch.equal(model(tokens), model.backbone(tokens))  # every component starts at passthrough
    True
    """

    components: Mapping[str, str] = MappingProxyType(
        {name: f"layers.*.{name}" for name in ("scorer", "geometry", "memory", "precision")}
        | {name: f"top.{name}" for name in ("top-down", "self-model", "dashboard", "concordance")}
    )

    def __init__(
        self,
        backbone: nn.Module | None = None,
        *,
        causal: bool = True,
        window: int | None = None,
        tokenizer: str | None = None,
    ) -> None:
        super().__init__()
        self.backbone = SmallGPT() if backbone is None else backbone
        if not all(hasattr(self._body, name) for name in ("wte", "wpe", "h")):
            raise CompnetsError(f"CCT wraps a GPT-2 with its language head, not {type(backbone).__name__}")
        (self.vocab, width), positions = self._body.wte.weight.shape, len(self._body.wpe.weight)
        self.causal, self.window, self.tokenizer = causal, window or positions, tokenizer
        require_count("window", self.window, 1, positions)
        narrative, tiers = _NARRATIVE, TIERS
        if width < _FULL_WIDTH:
            narrative, tiers = width // 4, _SMALL_TIERS
        self.layers = nn.ModuleList(
            nn.ModuleDict(
                {
                    "scorer": Scorer(width),
                    "geometry": Geometry(width, causal=causal),
                    "memory": Memory(width, tiers),
                    "precision": PrecisionWeighted(width),
                }
            )
            for _ in self._body.h
        )
        self.top = nn.ModuleDict(
            {
                "top-down": TopDown(width, len(self.layers)),
                "self-model": SelfModel(width, narrative),
                "dashboard": Dashboard(),
                "concordance": Concordance(width, narrative),
            }
        )
        for added in (self.layers, self.top):
            added.to(self._body.wte.weight)
        self.active = frozenset(self.components)
        self.train(self.backbone.training)

    @classmethod
    def pretrained(cls, name: str, *, causal: bool = True, window: int | None = None) -> Self:
        """Around a GPT-2 from the hub or a folder. It needs the `hf` extra."""
        backbone, tokenizer = files.pretrained_gpt2(name)
        return cls(backbone, causal=causal, window=window, tokenizer=tokenizer)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """From the file that `save` wrote, or a folder that holds one."""
        return files.load(cls, path)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write `cct.safetensors`, which holds all that `load` needs, tokenizer included."""
        files.save(self, folder)

    def forward(self, tokens: Tensor) -> Tensor:
        return self._windows(tokens, (), None).logits

    def run(
        self, tokens: Tensor, state: Mapping[str, Tensor] | None = None, *, terms: Iterable[str] = ()
    ) -> Window:
        """Logits, the state with which the text goes on, and the named losses and diagnostics."""
        return self._windows(tokens, {"state", *_known("term", terms, (*_LOSSES, *_DIAGNOSTICS))}, state)

    def activate(self, names: Iterable[str]) -> None:
        """Run these components and bypass the rest."""
        self.active = frozenset(_known("component", names, self.components))

    @contextmanager
    def bypassing(self, *names: str) -> Iterator[Self]:
        """Leave these components out for a while. With no names, all: the model is then its backbone."""
        before = self.active
        self.active = before.difference(_known("component", names or self.components, self.components))
        try:
            yield self
        finally:
            self.active = before

    def tiers(self) -> dict[str, list[nn.Parameter]]:
        """The parameters of each learning rate."""
        embeddings = [self._body.wte.weight, self._body.wpe.weight]
        return {
            "components": [*self.layers.parameters(), *self.top.parameters()],
            "backbone": [p for p in self.backbone.parameters() if not any(p is e for e in embeddings)],
            "embeddings": embeddings,
        }

    def parameter_counts(self) -> dict[str, int]:
        counts = dict.fromkeys(("backbone", *self.components), 0)
        for path, parameter in self.named_parameters():
            counts[next(name for name in path.split(".") if name in counts)] += parameter.numel()
        return counts

    @property
    def _body(self) -> Any:
        return getattr(self.backbone, "transformer", self.backbone)

    def _windows(self, tokens: Tensor, wanted: Collection[str], state: Mapping[str, Tensor] | None) -> Window:
        pieces, logits, terms = tokens.split(self.window, dim=1), [], dict[str, list[Tensor]]()
        carried = dict(state or {})
        for index, piece in enumerate(pieces, 1):
            trace = Trace(wanted if index == len(pieces) else {*wanted, "state"}, carried, terms=terms)
            logits.append(self._window(piece.contiguous(), trace))
            carried = trace.after
        means = {name: torch.stack(values).mean(0) for name, values in terms.items() if name in wanted}
        return Window(logits[0] if len(logits) == 1 else torch.cat(logits, dim=1), carried, means)

    def _window(self, tokens: Tensor, trace: Trace) -> Tensor:
        blocks = self._body.h
        with ExitStack() as hooks:
            hooks.enter_context(
                blocks[0].register_forward_pre_hook(lambda _, args: trace.hidden.append(args[0]))
            )
            for index, block in enumerate(blocks):
                hooks.enter_context(block.register_forward_hook(partial(self._after_block, index, trace)))
            plain = isinstance(self.backbone, SmallGPT)
            logits: Tensor = self.backbone(tokens) if plain else self.backbone(tokens, use_cache=False)[0]
        return logits

    def _after_block(self, index: int, trace: Trace, block: nn.Module, args: Any, output: Any) -> Any:
        hidden = output[0] if isinstance(output, tuple) else output
        top = self.top.items() if index == len(self.layers) - 1 else ()
        for name, component in (*self.layers[index].named_children(), *top):
            if name in self.active:
                hidden = component(hidden, trace)
        trace.hidden.append(hidden)
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


def _known(kind: str, names: Iterable[str], known: Collection[str]) -> list[str]:
    listed = [names] if isinstance(names, str) else list(names)
    for name in listed:
        if name not in known:
            raise unknown(kind, name, known)
    return listed
