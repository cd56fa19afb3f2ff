"""The plain transformer that C-Former is compared with."""

import torch
from torch import Tensor, nn

from compnets.models.positions import sinusoids

_HEADS = 4
_WIDTH_STEP = 2 * _HEADS  # a width must divide among the heads, and into pairs of sines and cosines
_DEEP_FROM = 300_000  # parameters, from which there are four layers and not two
_USUAL_LAYER = 12  # a layer with the usual feed-forward width has this many times width^2 parameters


class TransformerClassifier(nn.Module):
    """C-Former's baseline, with as near to `parameters` as its feed-forward width can bring it.

    >>> model = TransformerClassifier(16, 10, parameters=30_000)
    >>> model(torch.randint(16, (4, 20))).shape
    torch.Size([4, 10])
    """

    def __init__(self, vocab: int, classes: int, *, parameters: int, pad: int | None = None) -> None:
        super().__init__()
        layers = 2 if parameters < _DEEP_FROM else 4
        usual_width = (parameters / (_USUAL_LAYER * layers)) ** 0.5
        width = _WIDTH_STEP * max(2, round(usual_width / _WIDTH_STEP))
        ends = (vocab + classes + 2) * width + classes  # the embedding, the last norm and the head
        attention = 4 * width**2 + 9 * width  # with a layer's norms and biases
        per_unit = 2 * width + 1  # of a feed-forward layer
        hidden = max(_WIDTH_STEP, round((parameters - ends - layers * attention) / (layers * per_unit)))
        self._pad = pad
        self.embed = nn.Embedding(vocab, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, _HEADS, hidden, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, tokens: Tensor) -> Tensor:
        padding = None if self._pad is None else tokens == self._pad  # [B, T]
        hidden = self.embed(tokens)  # [B, T, width]
        hidden = hidden + sinusoids(hidden)
        for block in self.blocks:
            hidden = block(hidden, src_key_padding_mask=padding)
        kept = torch.ones_like(hidden[..., :1]) if padding is None else ~padding[..., None]  # [B, T, 1]
        logits: Tensor = self.head((hidden * kept).sum(1) / kept.sum(1))  # [B, classes]
        return logits
