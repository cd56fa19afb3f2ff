"""The bilinear causal scorer: one more attention head, whose score is a low-rank bilinear form."""

from torch import Tensor, nn

from compnets.models.cct.trace import Trace, normed, zeroed


class Scorer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        rank = 5 * width // 16  # which around GPT-2 gives the 9M parameters of Table 1
        self.project, self.out = nn.Linear(width, 3 * rank, bias=False), zeroed(rank, width)

    def forward(self, hidden: Tensor, trace: Trace | None = None) -> Tensor:
        query, key, value = self.project(normed(hidden))[:, None].chunk(3, dim=-1)  # each [B, 1, T, rank]
        read = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        change: Tensor = self.out(read[:, 0])
        return hidden + change
