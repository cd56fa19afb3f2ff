"""A parallel model against the single one: verdicts, and what they say."""

import copy
from pathlib import Path

import pytest
import torch
import torch._dynamo  # DDP imports it, and the ranks are forked from here
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import compnets
from compnets import CompnetsError, Equivalent, Parallel
from tests.parallel_zoo import FAULTS, SOUND, ddp, llama, mlp

EFFORT = 0.05


def result(subject, parallel, **options):
    return compnets.check(
        subject, [Equivalent(parallel, **{"modes": "train"} | options)], effort=EFFORT
    ).results[0]


def skip_old_fsdp(uses_fsdp):
    if uses_fsdp and not hasattr(torch.cpu.Stream, "record_event"):
        pytest.skip("this release of torch has no fully_shard on the CPU")


def unchecked(found):
    return " ".join(found.not_checked)


@pytest.mark.parametrize("model", [mlp, lambda: llama(longest=8)], ids=["mlp", "llama"])
@pytest.mark.parametrize("name", SOUND)
def test_torchs_own_plans_pass(name, model):
    skip_old_fsdp(name in ("fully_shard", "two by two"))
    found = result(model(), SOUND[name])
    assert found.outcome == "passed" and found.parts["weights"] == "passed", str(found)
    assert "gradient" not in unchecked(found)


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_named_and_its_twin_passes(name):
    skip_old_fsdp(name == "clipped_by_the_shards_norm")
    fault = FAULTS[name]
    found, twin = (fault.check(faulty, effort=EFFORT) for faulty in (True, False))
    assert (found.outcome, twin.outcome) == ("falsified", "passed"), f"{found}\n{twin}"
    assert found.counterexample.part == fault.part and fault.where in (None, found.counterexample.submodule)
    assert fault.says in found.message and "rank " in found.message, str(found)


def block():
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))
    return compnets.Subject(model, compnets.features(4, max_len=12))


def test_shards_of_a_sequence_that_make_up_one_dtensor_are_summed_and_must_be_even():
    def plan(model, mesh):
        styles = {
            "0": SequenceParallel(),
            "1": ColwiseParallel(input_layouts=Shard(1)),
            "3": RowwiseParallel(output_layouts=Shard(1)),
        }
        return parallelize_module(model, mesh, styles)

    found = result(block(), Parallel(plan, split="time"))
    assert found.outcome == "passed" and "do not divide" in unchecked(found), str(found)
    assert {length % 2 for length in found.searched["lengths"]} == {0}


def test_a_fault_that_needs_uneven_shards_is_found_and_shrunk():
    def step(model, batch):
        model(batch).square().mean().backward()

    found = result(block(), Parallel(ddp, split="batch", step=step))
    assert (found.counterexample.batch, found.counterexample.length) == (3, 2), str(found)
    assert "the ranks get [2, 1] of batch" in found.message


def test_adam_may_amplify_a_gradient_that_is_all_rounding():
    class Attention(nn.MultiheadAttention):  # the bias of its keys has no gradient
        def forward(self, x):
            return super().forward(x, x, x)[0]

    optimisers = {}

    def step(model, batch):
        optimiser = optimisers.setdefault("kept", torch.optim.AdamW(model.parameters(), lr=1e-5))
        (model(batch).square().sum() * (dist.get_world_size() if dist.is_initialized() else 1)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()

    subject = compnets.Subject(Attention(4, 2, 0.1, batch_first=True), compnets.features(4, max_len=12))
    found = result(subject, Parallel(ddp, ranks=3, split="batch", step=step))
    assert found.outcome == "passed" and found.parts["weights"] == "passed", str(found)


def test_an_optimiser_that_reduces_the_gradients_itself_is_judged_by_the_weights():
    class Reducing(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for each in self.param_groups[0]["params"]:
                if dist.is_initialized():
                    dist.all_reduce(each.grad)
                each -= 0.01 * each.grad

    def step(model, batch):
        model(batch).square().sum().backward()
        Reducing(model.parameters(), {}).step()

    found = result(block(), Parallel(lambda model, mesh: model, split="batch", step=step))
    assert (found.outcome, found.parts["gradients"], found.parts["weights"]) == (
        "passed",
        "not checked",
        "passed",
    )
    assert "gradients, since" in unchecked(found)


@pytest.mark.parametrize(("shares", "outcome"), [(1, "falsified"), (2, "passed")])
def test_a_weight_that_the_plan_computes_is_listed_and_judged_by_the_next_forward(shares, outcome):
    def plan(model, mesh):
        bias = model[3].bias = nn.Parameter(model[3].bias.detach() / 2)
        bias.register_hook(lambda gradient: gradient / shares)
        model[3].register_forward_hook(lambda _, args, y: y + bias.detach())
        return model

    found = result(block(), Parallel(plan))
    assert found.outcome == outcome and "update of 3.bias" in unchecked(found), str(found)


def test_a_model_whose_weights_cannot_be_found_is_no_pass():
    def hidden(model, mesh):
        kept = copy.deepcopy(model)
        model.apply(lambda part: part._parameters.clear())
        return lambda x: kept(x)

    assert result(block(), Parallel(hidden)).outcome == "inconclusive"


@pytest.mark.parametrize(("factor", "outcome"), [(1, "passed"), (1.2, "falsified")])
def test_mixed_precision_is_judged_within_its_tolerance(factor, outcome):
    def plan(model, mesh):
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model.up.register_full_backward_hook(lambda _, made, given: (factor * made[0],))
        return fully_shard(model, mesh=mesh, mp_policy=policy)

    skip_old_fsdp(True)
    found = result(mlp(), Parallel(plan, split="batch"), tolerance=0.05)
    assert found.outcome == outcome, str(found)


def test_batch_norm_uses_other_statistics_on_each_rank():
    subject = compnets.Subject(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), example=torch.randn(8, 4))
    found = result(subject, Parallel(ddp, split="batch"))
    assert found.outcome == "falsified" and found.counterexample.submodule == "1", str(found)


def test_nan_on_one_rank_is_a_difference():
    def plan(model, mesh):
        model[2].register_forward_hook(lambda _, args, y: y * (torch.nan if dist.get_rank() else 1))
        return model

    found = result(block(), Parallel(plan))
    assert found.outcome == "falsified" and "rank 1" in found.message, str(found)


@pytest.mark.parametrize(
    ("subject", "parallel", "says"),
    [
        (block, Parallel(lambda model, mesh: None), "must return the parallel model"),
        (block, Parallel(ddp, split="tiem"), "Did you mean 'time'"),
        (block, Parallel(ddp, step=lambda model, batch: None), "must call backward"),
        (lambda: compnets.Subject(torch.tanh, compnets.features(4)), Parallel(ddp), "torch.nn.Module"),
        (
            lambda: compnets.Subject(nn.Linear(4, 4), compnets.features(4, 8), output=torch.mean),
            Parallel(ddp, split="batch"),
            "step=",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_checked_is_an_error_with_its_cause(subject, parallel, says):
    found = result(subject(), parallel)
    assert found.outcome == "error" and says in found.message, str(found)


@pytest.mark.parametrize(
    "options",
    [
        {"ranks": 1},
        {"ranks": 1000},
        {"ranks": "two"},
        {"ranks": 2.5},
        {"ranks": (2, 2, 2)},
        {"split": 0},
        {"split": ("batch", "time")},
        {"step": "step"},
        {"plan": None},
    ],
    ids=str,
)
def test_bad_arguments_are_refused_at_once(options):
    with pytest.raises(CompnetsError):
        Parallel(**{"plan": ddp} | options)


def test_the_command_checks_saves_and_replays(cli):
    source = "import torch\nnet = torch.nn.Linear(4, 4)\ndef plan(model, mesh):\n    return {}\n"
    Path("train.py").write_text(source.format("model"))
    flags = "--features", 4, "--max-len", 8, "--effort", EFFORT
    run = cli("check", "train.py:net", *flags, "--law", "parallel=train.py:plan,ranks=2x1,split=batch")
    assert run.status == 1 and "replicas disagree" in run.text, run.text
    assert cli("replay", run.out.split()[-1]).status == 1
    mended = Equivalent(Parallel(lambda model, mesh: ddp(model, mesh["dp"]), (2, 1), "batch"))
    assert compnets.replay(run.out.split()[-1], law=mended).outcome == "passed"
