"""Torch's own ways to parallelise a model, and faults of parallel training, each beside a sound twin."""

from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import compnets

VOCAB, DIM, LONGEST = 12, 8, 12


class Mlp(nn.Module):
    def __init__(self, dropout=0.0, tied=False):
        super().__init__()
        self.embed, self.place = nn.Embedding(VOCAB, DIM), nn.Embedding(LONGEST, DIM)
        self.drop, self.norm = nn.Dropout(dropout), nn.LayerNorm(DIM)
        self.up, self.down, self.head = nn.Linear(DIM, 16), nn.Linear(16, DIM), nn.Linear(DIM, VOCAB)
        if tied:
            self.head.weight = self.embed.weight

    def positions(self, ids):
        return torch.arange(ids.shape[1], device=ids.device)

    def forward(self, input_ids, labels):
        h = self.drop(self.embed(input_ids) + self.place(self.positions(input_ids)))
        logits = self.head(self.down(F.gelu(self.up(self.norm(h)))))
        return {"logits": logits, "loss": F.cross_entropy(logits.mT, labels)}


def mlp(model=Mlp):
    ids = torch.randint(VOCAB, (2, 4, 6), generator=torch.Generator().manual_seed(0))
    return compnets.Subject(
        model,
        example={"input_ids": ids[0], "labels": ids[1]},
        axes={"input_ids": "batch time", "labels": "batch time"},
        limits={"time": LONGEST},
        name="mlp",
    )


def llama(longest=32):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, num_key_value_heads=2, use_cache=False, **sizes)
    ids = torch.randint(64, (4, 8), generator=torch.Generator().manual_seed(0))
    example = {
        "input_ids": ids,
        "attention_mask": (torch.arange(8) < torch.tensor([[8], [8], [5], [3]])).long(),
    }
    return compnets.Subject(
        lambda: transformers.LlamaForCausalLM(config), example=example, limits={"time": longest}, name="llama"
    )


# Torch's own


def ddp(model, mesh):
    return DistributedDataParallel(model, process_group=mesh.get_group())


def fsdp(model, mesh):
    for block in model.model.layers if hasattr(model, "model") else [model.up]:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    if isinstance(model, Mlp):
        return parallelize_module(model, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    columns = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj")
    plan = {f"model.layers.*.{name}": ColwiseParallel() for name in columns}
    plan |= {f"model.layers.*.{name}": RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    return parallelize_module(model, mesh, plan | {"lm_head": ColwiseParallel()})  # the logits stay sharded


def sequence_parallel(model, mesh):
    """Each norm works on a part of the sequence."""

    def scattered(norm):
        to_shards = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
        parallelize_module(norm, mesh, to_shards)
        parallelize_module(norm, mesh, SequenceParallel())
        norm.register_forward_hook(lambda _, args, y: y.full_tensor())

    for name, part in model.named_modules():
        if name.endswith("norm"):
            scattered(part)
    return tensor_parallel(model, mesh)


def two_by_two(model, mesh):
    return fsdp(tensor_parallel(model, mesh["tp"]), mesh["dp"])


SOUND = {
    "ddp": compnets.Parallel(ddp, split="batch"),
    "fully_shard": compnets.Parallel(fsdp, split="batch"),
    "tensor": compnets.Parallel(tensor_parallel),
    "sequence": compnets.Parallel(sequence_parallel),
    "two by two": compnets.Parallel(two_by_two, ranks=(2, 2), split="batch"),
}


# Faults


@dataclass(frozen=True)
class Fault:
    plan: object
    step: object
    part: str
    where: str | None
    says: str
    model: object
    options: dict = field(default_factory=dict)

    def check(self, faulty, **options):
        plan, step = (each and partial(each, faulty) for each in (self.plan, self.step))
        law = compnets.Equivalent(compnets.Parallel(plan, step=step, **self.options), modes="train")
        return compnets.check(mlp(self.model), [law], **options).results[0]


FAULTS = {}


def fault(part, where=None, says="", model=Mlp, plan=None, **options):
    """With `plan`, what is decorated is the step."""

    def register(function):
        both = (lambda faulty, model, mesh: plan(model, mesh), function) if plan else (function, None)
        FAULTS[function.__name__] = Fault(*both, part, where, says, model, options)
        return function

    return register


def summed(tensor):
    tensor = tensor.clone()
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def mine(tensor, dim):
    return tensor.chunk(world(), dim)[dist.get_rank()]


def before_backward(parameters, change):
    for each in parameters:
        each.register_hook(change)


@fault("gradients", "norm", "replicas disagree")
def norm_never_reduced(faulty, model, mesh):
    """NVIDIA-NeMo/RL 3716: under sequence parallelism each rank has only its positions' share."""

    def scatter(_, args):
        return DTensor.from_local(args[0], mesh, [Replicate()]).redistribute(mesh, [Shard(1)]).to_local()

    model.norm.register_forward_pre_hook(scatter)
    model.norm.register_forward_hook(lambda _, args, y: DTensor.from_local(y, mesh, [Shard(1)]).full_tensor())
    before_backward(() if faulty else model.norm.parameters(), summed)
    return model


@fault("gradients", "head", "is 2 times", split="batch")
def summed_instead_of_averaged(faulty, model, mesh):
    before_backward(model.parameters(), lambda gradient: summed(gradient) / (1 if faulty else world()))
    return model


class Enter(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: summed(gradient))


class Leave(torch.autograd.Function):
    forward = staticmethod(lambda context, x: summed(x))
    backward = staticmethod(lambda context, gradient: gradient)


class Columns(nn.Module):
    def __init__(self, whole):
        super().__init__()
        self.w, self.b = (nn.Parameter(mine(each.detach(), 0).clone()) for each in whole.parameters())

    def forward(self, x):
        return F.linear(Enter.apply(x), self.w, self.b)


class Rows(nn.Module):
    def __init__(self, whole, faulty=False):
        super().__init__()
        self.w, self.b, self.faulty = (
            nn.Parameter(mine(whole.weight.detach(), 1).T.clone()),
            whole.bias,
            faulty,
        )

    def forward(self, x):
        return Leave.apply(x @ self.w + self.b) if self.faulty else Leave.apply(x @ self.w) + self.b


@fault("train", "down")
def bias_on_every_rank(faulty, model, mesh):
    model.up, model.down = Columns(model.up), Rows(model.down, faulty)
    return model


@fault("gradients", plan=ddp, split="batch")
def mean_of_means(faulty, model, batch):
    count = (batch["labels"] != -100).sum()
    share = 1 if faulty else world() * count / summed(count)
    (share * model(**batch)["loss"]).backward()
    torch.optim.AdamW(model.parameters()).step()


def norm_of(gradients):
    squares = [each.square().sum() for each in gradients]
    return sum(each.full_tensor() if isinstance(each, DTensor) else each for each in squares).sqrt()


def clipped_step(model, norm):
    for each in model.parameters():
        each.grad.mul_(min(1.0, 0.1 / float(norm)))
    torch.optim.SGD(model.parameters(), lr=0.1, foreach=False).step()


@fault("gradients", says="times", plan=fsdp)
def clipped_by_the_shards_norm(faulty, model, batch):
    model(**batch)["loss"].backward()
    gradients = [each.grad for each in model.parameters()]
    clipped_step(model, norm_of(each.to_local() if faulty and world() > 1 else each for each in gradients))


@fault("train", "place", "rank 1", split="time")
def positions_start_again(faulty, model, mesh):
    def positions(ids):
        lengths = summed(F.one_hot(torch.tensor(dist.get_rank()), world()).to(ids) * ids.shape[1])
        return torch.arange(ids.shape[1], device=ids.device) + (
            0 if faulty else lengths[: dist.get_rank()].sum()
        )

    model.positions = positions
    return ddp(model, mesh)


@fault("gradients", says="times", plan=tensor_parallel)
def replicas_counted_in_the_norm(faulty, model, batch):
    """NVIDIA-NeMo/RL 3788, ROCm/TransformerEngine 715."""
    model(**batch)["loss"].backward()
    gradients = [each.grad for each in model.parameters()]
    if faulty:
        local = [each.to_local() if isinstance(each, DTensor) else each for each in gradients]
        return clipped_step(model, summed(norm_of(local).square()).sqrt())
    return clipped_step(model, norm_of(gradients))


@fault("gradients", "norm", "is 2 times")
def reduced_twice(faulty, model, mesh):
    """inclusionAI/AReno 496: the layer after it has already summed what flows back."""
    before_backward(model.norm.parameters() if faulty else (), summed)
    return tensor_parallel(model, mesh)


@fault("gradients", "embed", model=partial(Mlp, tied=True))
def tied_weights_come_apart(faulty, model, mesh):
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    parallelize_module(model, mesh, plan)
    if not faulty:
        model.head.weight = model.embed.weight
    return model


@fault("replicas", says="same random numbers", model=partial(Mlp, dropout=0.2))
def replicas_drop_apart(faulty, model, mesh):
    torch.manual_seed(7 + faulty * dist.get_rank())
    return tensor_parallel(model, mesh)


@fault("train", "embed", "rank 1")
def ranks_start_apart(faulty, model, mesh):
    """pytorch/torchtitan 166, facebookresearch/ParlAI 1846."""
    model.embed.weight.data[:, 0] += 0.01 * dist.get_rank()
    return model if faulty else ddp(model, mesh)


class Centred(Mlp):
    """It keeps a running statistic of its inputs, as a codebook does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("counts", torch.zeros(VOCAB))
        self.total = lambda counts: counts

    def forward(self, input_ids, labels):
        outputs = super().forward(input_ids, labels)
        logits = outputs["logits"] - 0.01 * self.counts
        if self.training:
            self.counts += self.total(F.one_hot(input_ids, VOCAB).sum((0, 1)))
        return outputs | {"logits": logits}


@fault("weights", says="a buffer", model=Centred, split="batch")
def statistics_of_one_rank(faulty, model, mesh):
    """espnet/espnet 6284: the first rank's statistics are broadcast, and the others' are lost."""
    if not faulty:
        model.total = summed
    return ddp(model, mesh)


@fault("weights", "head", "update", plan=ddp, split="batch")
def shards_of_the_update_never_shared(faulty, model, batch):
    count = (batch["labels"] != -100).sum()
    (model(**batch)["loss"] * world() * count / summed(count)).backward()
    parameters, rank = list(model.parameters()), dist.get_rank() if world() > 1 else 0
    torch.optim.Adam(parameters[rank :: world()], lr=0.01).step()
    for index, each in enumerate(parameters if world() > 1 and not faulty else ()):
        dist.broadcast(each.data, index % world())
