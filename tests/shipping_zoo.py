"""Faults of training and shipping, each beside a correct twin. `where` is the submodule at fault."""

from collections import OrderedDict
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import compnets

VOCAB, DIM = 11, 8


@dataclass(frozen=True)
class Pair:
    model: type
    law: object  # a law, or a function from `faulty` to one
    where: str | None
    says: str

    def subject(self, faulty):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            example = self.model.example()
        name = f"{self.model.__name__}-{'faulty' if faulty else 'twin'}"
        return compnets.Subject(partial(self.model, faulty), example=example, axes=self.model.axes, name=name)

    def law_for(self, faulty):
        return self.law if isinstance(self.law, compnets.Law | str) else self.law(faulty)


PAIRS = {}


def pair(law, where=None, says="", name=None):
    def register(model):
        PAIRS[name or model.__name__] = Pair(model, law, where, says)
        return model

    return register


class Features(nn.Module):
    axes = {"x": "batch time _"}

    def __init__(self, faulty):
        super().__init__()
        self.faulty, self.first, self.last = faulty, nn.Linear(DIM, DIM), nn.Linear(DIM, 3)
        self.inner = self.build()

    def build(self):
        return nn.Tanh()

    def forward(self, x):
        return self.last(self.inner(self.first(x)))

    @staticmethod
    def example():
        return {"x": torch.randn(2, 5, DIM)}


class Labelled(nn.Module):
    axes = {"input_ids": "batch time", "labels": "batch time"}

    def __init__(self, faulty):
        super().__init__()
        self.faulty, self.embed, self.head = faulty, nn.Embedding(VOCAB, DIM), nn.Linear(DIM, VOCAB)
        self.block = nn.Sequential(nn.Linear(DIM, 16), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, DIM))

    def mix(self, h):
        return self.block(h)

    def forward(self, input_ids, labels):
        h = self.embed(input_ids)
        return {"loss": F.cross_entropy(self.head(h + self.mix(h)).transpose(1, 2), labels)}

    @staticmethod
    def example():
        return {"input_ids": torch.randint(VOCAB, (3, 7)), "labels": torch.randint(VOCAB, (3, 7))}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def equivalent(transform):
    return lambda faulty: compnets.Equivalent(partial(transform, faulty))


# equivalent


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.drop, self.scale = nn.Linear(DIM, DIM), nn.Dropout(0.1), 2.0
        self.down, self.up = nn.Parameter(torch.randn(2, DIM)), nn.Parameter(torch.zeros(DIM, 2))

    def forward(self, x):
        return self.base(x) + self.scale * self.drop(x) @ self.down.T @ self.up.T


def merge(faulty, model):
    lora = model.inner
    lora.base.weight.data += (1 if faulty else lora.scale) * lora.up @ lora.down
    model.inner = lora.base
    return model


@pair(equivalent(merge), "inner")
class MergeWithoutTheScale(Features):
    """At the initial weights the adapter is zero, and any merge is right."""

    def build(self):
        return Lora()


def fold(faulty, model):
    for index in (0, 3):
        conv, norm = model.layers[index], model.layers[index + 1]
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        mean = 0 if faulty and index == 3 else norm.running_mean
        conv.weight.data *= gain[:, None, None]
        conv.bias.data = (conv.bias - mean) * gain + norm.bias
        model.layers[index + 1] = nn.Identity()
    return model


@pair(equivalent(fold), "layers.3")
class FoldWithoutTheMean(nn.Module):
    axes = {"x": "batch _ time"}

    def __init__(self, faulty):
        super().__init__()
        blocks = ([nn.Conv1d(3, 3, 3, padding=1), nn.BatchNorm1d(3), nn.ReLU()] for _ in range(2))
        self.layers = nn.Sequential(*next(blocks), *next(blocks))

    def forward(self, x):
        return self.layers(x)

    @staticmethod
    def example():
        return {"x": torch.randn(2, 3, 7)}


@pair("equivalent=trace")
class TracedBranch(Features):
    def forward(self, x):
        y = super().forward(x)
        return y / 2 if self.faulty and x.shape[1] > 40 else y


@pair("equivalent=export")
class ExportedSingleRow(Features):
    """Export takes a dynamic size to be at least 2, and the program does not refuse a 1."""

    def forward(self, x):
        y = super().forward(x)
        return 2 * y if self.faulty and x.shape[0] == 1 else y


def checkpointed(faulty, model):
    model.mix = partial(checkpoint, model.block, use_reentrant=False, preserve_rng_state=not faulty)
    return model


@pair(equivalent(checkpointed), "block.2", "draws new random numbers")
class CheckpointedWithNewMasks(Labelled):
    """allenai/OLMo-core 828, as a transform."""


def reentrant(faulty, model):
    model.mix = partial(checkpoint, model.block, use_reentrant=faulty)
    return model


@pair(equivalent(reentrant), "block.3")
class ReentrantAfterAFrozenTable(Labelled):
    """With no input that needs a gradient, a reentrant checkpoint gives its block none."""

    def __init__(self, faulty):
        super().__init__(faulty)
        self.embed.requires_grad_(False)


def port(faulty):
    def theirs():
        norm = nn.LayerNorm(DIM, eps=1e-3 if faulty else 1e-5)
        return Theirs(OrderedDict(fc1=nn.Linear(DIM, DIM), norm=norm, fc2=nn.Linear(DIM, 3)))

    return compnets.Equivalent(compnets.Port(theirs, {"first": "fc1", "inner": "norm", "last": "fc2"}))


class Theirs(nn.Sequential):
    def forward(self, x):
        return super().forward(x)


@pair(port, "inner")
class PortWithAnotherEpsilon(Features):
    def build(self):
        return nn.LayerNorm(DIM)


# round-trip


@pair("round-trip", "", "does not carry order")
class UnsavedShuffle(Features):
    """ikostrikov/pytorch-flows 17."""

    def __init__(self, faulty):
        super().__init__(faulty)
        self.spare = torch.randn(3)  # it differs too, and does no harm
        self.register_buffer("order", torch.randperm(DIM), persistent=not faulty)

    def forward(self, x):
        return super().forward(x[..., self.order])


class WarmUp(nn.Module):
    def __init__(self, faulty):
        super().__init__()
        self.steps = 0
        if not faulty:
            del self.steps
            self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        self.steps += self.training
        return x * (1 + self.steps / 100)


@pair("round-trip", "inner", "does not carry inner.steps")
class UnsavedCounter(Features):
    def build(self):
        return WarmUp(self.faulty)


@pair("round-trip", "", "does not carry experts")
class LayersInAList(Features):
    def __init__(self, faulty):
        super().__init__(faulty)
        self.experts = (list if faulty else nn.ModuleList)([nn.Linear(3, 3)])

    def forward(self, x):
        return self.experts[0](super().forward(x))


@pair("round-trip", says="does not load")
class BufferMadeInTraining(Features):
    def __init__(self, faulty):
        super().__init__(faulty)
        self.register_buffer("mean", None if faulty else torch.zeros(DIM))

    def forward(self, x):
        if self.training:
            self.mean = x.detach().mean((0, 1))
        return super().forward(x if self.mean is None else x - self.mean)


# gradients


@pair("gradients", "block.2", "draws new random numbers")
class CheckpointRandomness(Labelled):
    """allenai/OLMo-core 828."""

    def mix(self, h):
        return checkpoint(self.block, h, use_reentrant=False, preserve_rng_state=not self.faulty)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x, slip):
        context.save_for_backward(x)
        context.slip = slip
        return x * x.sigmoid()

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * x.sigmoid() * (1 + context.slip * x * (1 - x.sigmoid())), None


@pair("gradients", "inner.1", "ignore=['inner.1']")
class SlightlyWrongBackward(Features):
    def build(self):
        swish = Apply(lambda x: Swish.apply(x, 0.99 if self.faulty else 1.0))
        return nn.Sequential(nn.ReLU(), swish, nn.Linear(DIM, DIM), Apply(swish.function))


@pair("gradients", "inner", "a detach in inner")
class DetachedNorm(Features):
    def build(self):
        def normalised(x):
            weights = (x - x.amax(-1, keepdim=True).detach()).exp()  # this one does no harm
            total = weights.sum(-1, keepdim=True)
            return weights / (total.detach() if self.faulty else total)

        return Apply(normalised)


@pair("gradients", "inner", "SqrtBackward")
class DistanceToItself(Features):
    def build(self):
        eps = 0 if self.faulty else 1e-2
        return Apply(
            lambda x: ((x[:, :, None] - x[:, None, -4:]).square().sum(-1) + eps).sqrt()[..., -1:] * x
        )


@pair("gradients", "inner", "NaN")
class OverflowBehindWhere(Features):
    def build(self):
        bounded = (lambda x: x) if self.faulty else partial(torch.clamp, max=20)
        return Apply(lambda x: torch.where(x > 20, x, bounded(x).exp().log1p()))


@pair("gradients", "", "a detach")
class RoutedExperts(Features):
    """The twin has kinks, ties, top-k routing and a cast to float32."""

    def forward(self, x):
        h = F.relu(self.first(x)).float().to(x.dtype)
        weight, chosen = h.softmax(-1).topk(2)
        weight = weight.data if self.faulty else weight
        mixed = h.gather(-1, chosen) * weight
        return self.last(h).abs().amax(1, keepdim=True) + mixed.sum(-1, keepdim=True)


def as_in_memory(tensor):
    """As a kernel reads it that takes no strides."""
    room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    flat = tensor.as_strided((min(room, tensor.numel()),), (1,))
    return F.pad(flat, (0, tensor.numel() - len(flat))).view(tensor.shape)


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, x, read_input, read_gradient):
        context.save_for_backward(x)
        context.read = read_input, read_gradient
        return x.sin().contiguous()

    @staticmethod
    def backward(context, gradient):
        read_input, read_gradient = context.read
        return read_gradient(gradient) * read_input(*context.saved_tensors).cos(), None, None


def blind_to(is_missed):
    return lambda tensor: as_in_memory(tensor) if is_missed(tensor) else tensor


BLIND_SPOTS = {
    "sliced": lambda tensor: tensor.stride(-1) == 1 and 0 not in tensor.stride(),
    "transposed": lambda tensor: not tensor.storage_offset() and 0 not in tensor.stride(),
    "expanded": lambda tensor: 0 in tensor.stride(),
}

for layout, is_missed in BLIND_SPOTS.items():

    @pair("gradients", "inner", f"incoming gradient is {layout}", name=f"BackwardOf{layout.title()}Gradients")
    class StrideBlindBackward(Features):
        """fla-org/flash-linear-attention 871."""

        read = staticmethod(blind_to(is_missed))

        def build(self):
            return Apply(lambda x: Kernel.apply(x, torch.clone, self.read if self.faulty else torch.clone))

        def forward(self, x):
            return self.inner(self.first(x))


@pair("gradients", says="inputs are")
class StrideBlindToItsInput(Features):
    def forward(self, x):
        h = Kernel.apply(x, as_in_memory if self.faulty else torch.clone, torch.clone)
        return self.last(F.dropout(h, 0.2, self.training) + F.dropout(x, 0.2, self.training))


# accumulation


def step(faulty, model, batches):
    counts = [(batch["labels"] != -100).sum() for batch in batches]
    for batch, count in zip(batches, counts, strict=True):
        share = 1 / len(batches) if faulty else count / sum(counts)
        (model(**batch)["loss"] * share).backward()


@pair(lambda faulty: compnets.Accumulation(partial(step, faulty)))
class AccumulatedMeans(Labelled):
    """huggingface/transformers 24725."""


def step_by_rows(faulty, model, batches):
    """Right but for the ignored labels, and it goes on to the optimiser."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    counts = [len(each["labels"]) if faulty else (each["labels"] != -100).sum() for each in batches]
    for batch, count in zip(batches, counts, strict=True):
        (model(**batch)["loss"] * count / sum(counts)).backward()
    optimiser.step()
    optimiser.zero_grad()


@pair(lambda faulty: compnets.Accumulation(partial(step_by_rows, faulty)))
class WeightedByRows(Labelled):
    pass
