"""Our stand-in for GPT-2's pretraining: one small backbone a seed, trained once and shared by every arm."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor, nn

from compnets.models import CCT, SmallGPT
from compnets.protocols import Cell, train
from compnets.tasks import Corpus
from falsifiers import _muon

CACHE = Path(".compnets", "backbones")

_MATRIX_RATE, _EMBEDDING_RATE, _OTHER_RATE = 0.02, 0.05, 0.01
_WARM_UP = 30  # steps
_DECAY = 0.6  # the last share of the steps, over which the rates fall to zero


@dataclass(frozen=True)
class Pretraining:
    width: int
    layers: int
    steps: int
    batch_size: int
    context: int

    def backbone(self, text: Corpus, seed: int, device: torch.device) -> nn.Module:
        """A fresh copy. The global random stream is left as it was, whether or not the cache had it."""
        code = b"".join(Path(file).read_bytes() for file in (__file__, _muon.__file__))
        key = hashlib.sha256(f"{self} {text.digest()} {seed} {device.type}".encode() + code).hexdigest()
        folder = CACHE / key[:16]
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"), torch.random.fork_rng([]):
            if not (folder / "cct.safetensors").exists():
                CCT(self._trained(text, seed, device)).save(folder)
            return CCT.load(folder).backbone

    def _trained(self, text: Corpus, seed: int, device: torch.device) -> SmallGPT:
        torch.manual_seed(seed)
        model = SmallGPT(width=self.width, layers=self.layers).to(device)
        matrices = [p for p in model.h.parameters() if p.ndim == 2]
        vectors = [p for p in model.h.parameters() if p.ndim < 2]
        rest = [
            {"params": [model.wte.weight, model.wpe.weight], "lr": _EMBEDDING_RATE},
            {"params": [*vectors, *model.head.parameters()], "lr": _OTHER_RATE},
        ]
        train(
            Cell("backbone", seed, device),
            model,
            lambda step: text.sample(self.batch_size, self.context),
            next_token_loss,
            steps=self.steps,
            optimizer=_muon.Muon(matrices, _MATRIX_RATE, rest),
            schedule=lambda step: min((step + 1) / _WARM_UP, 1, (1 - step / self.steps) / _DECAY),
            phase="pretraining",
        )
        return model.cpu()


def next_token_loss(model: nn.Module, tokens: Tensor) -> Tensor:
    logits = model(tokens)[:, :-1].float()  # [B, T - 1, vocab]
    return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
