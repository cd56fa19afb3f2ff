"""Faulty models that take more than one [batch, time] tensor, each beside a correct twin.

Each class takes `faulty`, and has an `example()` and its `axes`. `where` is the submodule at fault.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

import compnets

VOCAB, DIM = 23, 8
GRAPH_AXES = {"x": "node _", "edge_index": "_ edge -> node", "batch": "node -> graph"}


@dataclass(frozen=True)
class Pair:
    law: object
    model: type
    sizes: dict  # of the smallest counterexample, where they are known
    where: str | None

    def subject(self, faulty, **changes):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            example = self.model.example()
        name = f"{self.model.__name__}-{'faulty' if faulty else 'twin'}"
        arguments = {"example": example, "axes": self.model.axes, "name": name} | changes
        return compnets.Subject(partial(self.model, faulty), **arguments)


PAIRS = {}


def pair(law, where=None, **sizes):
    def register(model):
        PAIRS[model.__name__] = Pair(law, model, sizes, where)
        return model

    return register


class Base(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.faulty = faulty
        self.build()

    def build(self):
        pass


def ids(*shape):
    return torch.randint(VOCAB, shape)


def right_padded(lengths):
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()


def graphs():
    edges = torch.tensor([[0, 1, 1, 3, 4, 5, 6], [1, 0, 2, 4, 5, 6, 3]])
    return {"x": torch.randn(9, 4), "edge_index": edges, "batch": torch.tensor([0, 0, 0, 1, 1, 1, 1, 2, 2])}


def total(values, index, count):
    return values.new_zeros(count, *values.shape[1:]).index_add(0, index, values)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key_value = nn.Linear(DIM, DIM), nn.Linear(DIM, 2 * DIM)

    def forward(self, h, memory, allowed):
        key, value = self.key_value(memory).chunk(2, -1)
        scores = (self.query(h) @ key.mT).masked_fill(~allowed, torch.finfo(h.dtype).min)
        return scores.softmax(-1) @ value


def lower_triangle(h):
    return torch.ones(h.shape[1], h.shape[1], dtype=torch.bool, device=h.device).tril()


class Seq2Seq(Base):
    axes = {
        "source": "batch source",
        "source_mask": "batch source",
        "target": "batch time",
        "return.logits": "batch time _",
    }

    def build(self):
        self.embed, self.head = nn.Embedding(VOCAB, DIM), nn.Linear(DIM, VOCAB)
        self.own, self.cross = Attention(), Attention()

    def decode(self, source, target, own_mask, cross_mask):
        memory, h = self.embed(source), self.embed(target)
        h = h + self.own(h, h, own_mask(h))
        return {"logits": self.head(h + self.cross(h, memory, cross_mask.bool()[:, None])), "memory": memory}

    @staticmethod
    def example():
        return {"source": ids(3, 6), "source_mask": right_padded([6, 2, 4]), "target": ids(3, 4)}


# Public bug reports


@pair(compnets.PaddingInvariant(mask="source_mask"), "cross", batch=1, source=2, time=1)
class CrossAttentionMask(Seq2Seq):
    """huggingface/transformers PR 47946: cross-attention is given no source mask."""

    def forward(self, source, source_mask, target):
        return self.decode(source, target, lower_triangle, source_mask.clamp(min=int(self.faulty)))


@pair(compnets.SegmentIndependent("seq_idx"), batch=1, time=2)
class PackedConvolution(Base):
    """huggingface/transformers PR 46588: a short convolution reads across packed documents."""

    axes = {"input_ids": "batch time", "seq_idx": "batch time"}

    def build(self):
        self.embed, self.now, self.earlier = nn.Embedding(VOCAB, DIM), nn.Linear(DIM, 5), nn.Linear(DIM, 5)

    def forward(self, input_ids, seq_idx):
        h = self.embed(input_ids)
        continues = F.pad(seq_idx.diff() == 0, (1, 0)) | self.faulty
        return self.now(h) + self.earlier(F.pad(h, (0, 0, 1, 0))[:, :-1] * continues[..., None])

    @staticmethod
    def example():
        return {"input_ids": ids(2, 5), "seq_idx": torch.tensor([[0, 0, 1, 1, 1], [0, 1, 1, 2, 2]])}


@pair("padding-invariant", "position", batch=1, time=2)
class LeftPaddedPositions(Base):
    """TransformerLensOrg/TransformerLens 1609: positions count the padding on the left."""

    axes = {"input_ids": "batch time", "attention_mask": "batch time"}

    def build(self):
        self.embed, self.position, self.mix = nn.Embedding(VOCAB, DIM), nn.Embedding(48, DIM), Attention()

    def forward(self, input_ids, attention_mask):
        counted = torch.ones_like(attention_mask) if self.faulty else attention_mask
        h = self.embed(input_ids) + self.position((counted.cumsum(1) - 1).clamp(min=0))
        return h + self.mix(h, h, lower_triangle(h) & attention_mask.bool()[:, None])

    @staticmethod
    def example():
        return {"input_ids": ids(2, 5), "attention_mask": right_padded([3, 5]).flip(1)}


@pair(compnets.SegmentIndependent("batch"), node=2, graph=2)
class GraphPooling(Base):
    """pyg-team/pytorch_geometric 57: an attention readout is normalised over all graphs of a batch."""

    axes = GRAPH_AXES | {"return": "graph _"}
    example = staticmethod(graphs)

    def build(self):
        self.message, self.gate = nn.Linear(4, DIM), nn.Linear(DIM, 1, bias=False)

    def forward(self, x, edge_index, batch):
        h, count = self.message(x), int(batch.max()) + 1
        h = (h + total(h[edge_index[0]], edge_index[1], len(h))).tanh()
        weight = self.gate(h).exp()
        return total(weight * h, batch, count) / (
            weight.sum() if self.faulty else total(weight, batch, count)
        )


# One for each law and kind of input


@pair("causal", "own", batch=1, source=1, time=2)
class DecoderSeesAhead(Seq2Seq):
    def forward(self, source, source_mask, target):
        mask = (lambda h: lower_triangle(h) | True) if self.faulty else lower_triangle
        return self.decode(source, target, mask, source_mask)


@pair("causal", "conv", batch=1, time=2, height=1, width=1)
class Video(Base):
    axes = {"clip": "batch _ time height width"}

    def build(self):
        self.lift, self.conv = nn.Conv3d(2, 3, 1), nn.Conv3d(3, 2, 3, padding=(int(self.faulty), 1, 1))

    def forward(self, clip):
        return self.conv(F.pad(self.lift(clip), (0, 0, 0, 0, 0 if self.faulty else 2, 0)))

    @staticmethod
    def example():
        return torch.randn(2, 2, 4, 5, 6)


@pair("causal", time=2)
class SecondInputLeaks(Base):
    """The first input is read causally, and a nested second one is not."""

    axes = {"x": "time _", "extra.gates": "_ time"}

    def forward(self, x, extra, gain):
        gates = extra["gates"].sum(0)[:, None]
        return gain * x.cumsum(0) * (gates.flip(0) if self.faulty else gates), None

    @staticmethod
    def example():
        return torch.randn(5, 3), {"gates": torch.randn(2, 5)}, 2.0


@pair("batch-independent", "norm", batch=2)
class Image(Base):
    axes = {"image": "batch _ height width"}

    def build(self):
        self.conv, self.norm = (
            nn.Conv2d(3, 4, 3, stride=2),
            nn.BatchNorm2d(4, track_running_stats=not self.faulty),
        )

    def forward(self, image):
        return self.norm(self.conv(image)).relu().mean((2, 3))

    @staticmethod
    def example():
        return torch.rand(2, 3, 9, 11)


@pair("padding-invariant", batch=1, time=2)
class PackedRecurrence(Base):
    """Its output is only as long as the longest row, and the faulty one reads the padding."""

    axes = {"x": "batch time _", "lengths": "batch"}

    def build(self):
        self.rnn = nn.GRU(3, 4, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        if self.faulty:
            return self.rnn(x)[0]
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]

    @staticmethod
    def example():
        return {"x": torch.randn(3, 5, 3), "lengths": torch.tensor([5, 4, 2])}


@pair(compnets.Local(2), "second", batch=1, time=4)
class WindowTooWide(Base):
    """The extra reach is backwards only."""

    axes = {"x": "batch _ time"}

    def build(self):
        self.first, self.second = nn.Conv1d(2, 2, 3, padding=1), nn.Conv1d(2, 2, 3 + self.faulty)

    def forward(self, x):
        return self.second(F.pad(self.first(x), (1 + self.faulty, 1)))

    @staticmethod
    def example():
        return torch.randn(2, 2, 7)


@pair("prefix-stable", batch=1, time=2)
class ScaledByLength(Base):
    axes = {"x": "batch time _"}

    def forward(self, x):
        counts = torch.arange(1, x.shape[1] + 1, device=x.device)[:, None]
        return x.cumsum(1) / (x.shape[1] if self.faulty else counts)

    @staticmethod
    def example():
        return torch.randn(2, 5, 3)


class MessagePassing(nn.Linear):
    by_number = False

    def forward(self, h, edge_index):
        source, target = edge_index.sort(0).values if self.by_number else edge_index
        return h + total(super().forward(h)[source], target, len(h))


@pair("permutation-equivariant", "second", node=2, graph=1)
class EdgesByNumber(Base):
    """Messages go from the lower node number to the higher."""

    axes = GRAPH_AXES
    example = staticmethod(graphs)

    def build(self):
        self.first, self.drop, self.second = MessagePassing(4, 4), nn.Dropout(0.2), MessagePassing(4, 4)
        self.second.by_number = self.faulty

    def forward(self, x, edge_index, batch):
        h = self.second(self.drop(self.first(x, edge_index).tanh()), edge_index)
        return {"nodes": h, "edges": h[edge_index].sum(0), "graphs": total(h, batch, int(batch.max()) + 1)}


@pair("segment-independent", node=2, graph=2)
class MeanOverAllNodes(Base):
    """No value of another graph is read, only how many nodes it has."""

    axes = GRAPH_AXES
    example = staticmethod(graphs)

    def forward(self, x, edge_index, batch):
        return total(x, batch, int(batch.max()) + 1) / (len(x) if self.faulty else batch.bincount()[:, None])


class Molecule(Base):
    axes = {"z": "node", "pos": "node xyz", "return.energy": "", "return.forces": "node xyz"}

    def build(self):
        self.charge, self.radial = nn.Embedding(5, 1), nn.Linear(1, 1)

    def pairs(self, z, offsets):
        strength = self.radial((1 + offsets.square().sum(-1, keepdim=True)).rsqrt()) * self.charge(z)
        return {"energy": strength.sum(), "forces": (strength * offsets).sum(1)}

    @staticmethod
    def example():
        return {"z": torch.tensor([0, 4, 2, 2]), "pos": torch.randn(4, 3)}


@pair("rotation-equivariant", "shift", node=1)
class BiasOnForces(Molecule):
    """torchmd/torchmd-net 57 once more, with nothing but named axes."""

    def build(self):
        super().build()
        self.shift = nn.Linear(1, 1, bias=self.faulty)
        if self.faulty:
            nn.init.zeros_(self.shift.bias)

    def forward(self, z, pos):
        found = self.pairs(z, pos[:, None] - pos)
        return found | {"forces": self.shift(found["forces"][..., None])[..., 0]}


@pair(compnets.RotationEquivariant(reflections=True))
class Chiral(Molecule):
    """A cross product turns with every rotation, and not with a mirror."""

    def forward(self, z, pos):
        found = self.pairs(z, pos[:, None] - pos)
        return found | {"forces": torch.linalg.cross(found["forces"], pos)} if self.faulty else found


@pair(compnets.TranslationInvariant("pos"), node=1)
class AbsolutePositions(Molecule):
    def forward(self, z, pos):
        return self.pairs(z, pos[:, None] - (0.999 if self.faulty else 1) * pos)


@pair(compnets.TranslationInvariant("position_ids"), batch=1)
class RotaryOnQueriesAlone(Base):
    axes = {"x": "batch time _", "position_ids": "batch time"}

    def forward(self, x, position_ids):
        turned = torch.view_as_complex(x) * torch.exp(0.3j * position_ids.to(x.dtype))
        keys = torch.view_as_complex(x) if self.faulty else turned
        return (turned[:, :, None] * keys[:, None].conj()).real.softmax(-1) @ x

    @staticmethod
    def example():
        return {"x": torch.randn(2, 5, 2), "position_ids": torch.arange(5).repeat(2, 1)}


@pair("streaming", batch=1, time=2)
class NestedCache(Base):
    """Two inputs, a dictionary of outputs, and a state that is an object of objects."""

    axes = {"x": "time batch _", "gate": "time batch"}

    @dataclass
    class Cache:
        layers: list

    def forward(self, x, gate):
        return {"sums": (x * gate[..., None]).cumsum(0)}

    def stream(self, x, gate, state):
        sums = self(x, gate)["sums"] + (state.layers[0].layers[0] if state else 0)
        count = (state.layers[1] if state else 0) + torch.tensor(1.0 if self.faulty else len(x))
        return {"sums": sums}, self.Cache([self.Cache([sums[-1]]), count])

    @staticmethod
    def example():
        return {"x": torch.randn(5, 2, 3), "gate": torch.randn(5, 2)}


@pair("live", "unused")
class UnusedEdgeLayer(Base):
    axes = GRAPH_AXES
    example = staticmethod(graphs)

    def build(self):
        self.used, self.unused = MessagePassing(4, 4), MessagePassing(4, 4)

    def forward(self, x, edge_index, batch):
        h = self.used(x, edge_index)
        return h if self.faulty else self.unused(h, edge_index), batch


@pair("device-agnostic", "own")
class MaskOnTheCpu(Seq2Seq):
    def forward(self, source, source_mask, target):
        mask = (lambda h: lower_triangle(h).cpu()) if self.faulty else lower_triangle
        return self.decode(source, target, mask, source_mask)
