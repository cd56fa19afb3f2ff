"""Three tiers of slots. A token reads what earlier tokens wrote, and tiers consolidate between windows."""

import torch
from torch import Tensor, nn

from compnets.models.cct.trace import Trace, earlier, full_precision, normed, zeroed

TIERS = (64, 32, 128)  # buffer, working, episodic
_KEPT = 0.9  # of episodic memory from one window to the next, so that it stays bounded


class Memory(nn.Module):
    """A slot holds the weighted mean of its learned start and of all that was written to it."""

    def __init__(self, width: int, tiers: tuple[int, int, int] = TIERS) -> None:
        super().__init__()
        self._tiers = list(tiers)
        # A query, a key, a value, and for each tier a gate to read and a gate to write.
        self._sizes = [width // 8, width // 8, width // 4, 2 * len(tiers)]
        self.project = nn.Linear(width, sum(self._sizes))
        self.addresses = nn.Parameter(torch.randn(sum(tiers), width // 8) / (width // 8) ** 0.5)
        self.start = nn.Parameter(0.02 * torch.randn(sum(tiers), width // 4))
        self.out = zeroed(width // 4, width)

    def forward(self, hidden: Tensor, trace: Trace) -> Tensor:
        name = f"memory {len(trace.hidden)}"
        with full_precision(hidden):
            projected = self.project(normed(hidden.to(self.start.dtype)))
            query, key, value, gates = projected.split(self._sizes, -1)
            read_gates, write_gates = gates.chunk(2, dim=-1)  # each [B, T, tiers]
            reads = self._address(query, read_gates.softmax(-1))  # [B, T, slots]
            writes = self._address(key, write_gates.sigmoid())  # [B, T, slots]
            # [B, slots, width + 1]: the sum of what was written, and its weight
            empty = value.new_zeros(value.shape[0], self.start.shape[0], value.shape[-1] + 1)
            held = trace.before.get(name, empty)
            seen = self.visible(hidden).to(value.dtype)
            reads = reads / (1 + held[:, None, :, -1] + seen @ writes)
            from_before = reads @ (self.start + held[..., :-1])  # [B, T, width / 4]
            read = from_before + (reads @ writes.mT * seen) @ value  # and from this window's earlier tokens
            if "state" in trace.wanted:
                trace.after[name] = self._consolidated(
                    held + writes.mT @ nn.functional.pad(value, (0, 1), value=1)
                )
            return hidden + self.out(read).to(hidden.dtype)  # type: ignore[no-any-return]

    def visible(self, hidden: Tensor) -> Tensor:
        """[T, T]: whose writes each token reads."""
        return earlier(hidden)

    def _address(self, key: Tensor, strengths: Tensor) -> Tensor:
        tiers = (key @ self.addresses.T).split(self._tiers, -1)
        return torch.cat([tier.softmax(-1) * strengths[..., [index]] for index, tier in enumerate(tiers)], -1)

    def _consolidated(self, held: Tensor) -> Tensor:
        """The buffer empties into like working slots, and half of working memory into like episodic ones."""
        buffer, working, episodic = held.split(self._tiers, 1)
        first, second, third = self.addresses.split(self._tiers)
        episodic = _KEPT * episodic + (third @ second.T).softmax(0) @ (working / 2)
        working = working / 2 + (second @ first.T).softmax(0) @ buffer
        return torch.cat([torch.zeros_like(buffer), working, episodic], 1)
