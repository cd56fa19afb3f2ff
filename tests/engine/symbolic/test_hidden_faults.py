"""Faults that show only past the sizes that a search tries, each behind one thing that a trace may get wrong.

Plain torch shows that each is a fault, and none may be `proved`.
"""

import contextlib
import contextvars
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import compnets
from compnets import Subject, features
from tests.engine.symbolic.late import LATE, WIDTH, ahead, attention, late, positions

FAULTS = {}


def reads_the_future(forward, length=LATE + 10):
    x = torch.randn(1, length, WIDTH)
    y = torch.cat([x[:, :-1], x[:, -1:] + 5], 1)
    return not torch.allclose(forward(x)[:, :-1], forward(y)[:, :-1])


def reads_far_back(forward):
    x = torch.randn(2, LATE + 10, WIDTH)
    y = torch.cat([x[:, :1] + 5, x[:, 1:]], 1)
    return not torch.allclose(forward(x)[:, 10:], forward(y)[:, 10:])


def reads_the_batch_size(forward):
    x = torch.randn(LATE + 10, 4, WIDTH)
    return not torch.allclose(forward(x)[-1:], forward(x[-1:]), atol=1e-4)


def after_many_calls(forward):
    for _ in range(5000):
        forward(torch.randn(1, 2, WIDTH))
    return reads_the_future(forward, 8)


def fault(shown_by=reads_the_future, law="causal"):
    return lambda forward: FAULTS.setdefault(forward.__name__, (forward, shown_by, law))


def at_length(length):
    return lambda forward: reads_the_future(forward, length)


# Rules


@fault()
def where_as_a_method(x):
    q, k = positions(x)[:, None], positions(x)
    bias = (k - q - 1).clamp(max=0).to(x.dtype).where(k <= q + (q >= LATE), -torch.inf)
    return (0.1 * x @ x.mT + bias).softmax(-1) @ x


@fault()
def a_draw_that_is_named_like_an_operator(x):
    return x + late(ahead(x)) if torch.rand(()) < 2 else x


@fault()
def nan_of_an_empty_row(x):
    q, k = positions(x)[:, None], positions(x)
    return (x @ x.mT).masked_fill((k > q) | (q == LATE), -torch.inf).softmax(-1).nan_to_num(0.01) @ x


@fault(reads_far_back, compnets.Local(1))
def a_write_over_its_operand(x):
    h = x.clone()
    h[:, 1:, :2] += h[:, :-1, :2]
    return x + late(h)


@fault(reads_far_back, compnets.Local(1))
def a_mask_of_bytes(x):
    h = x.clone()
    h[:, (positions(x) >= LATE).byte()] = x[:, :1]
    return h


@fault()
def a_copy_in_another_memory_format(x):
    h = late(ahead(x))[..., None].repeat(1, 1, 1, 2)
    h.to(memory_format=torch.channels_last).zero_()
    return x + h[..., 0]


@fault(at_length(1025))
def overflow_of_int64(x):
    stamp = positions(x) * 2**53
    return attention(x * 0.1, x, x, stamp <= stamp[:, None])


@fault(at_length(1026))
def rounding_in_float64(x):
    stamp = positions(x).double() + (2**53 - 1024)
    return attention(x * 0.1, x, x, stamp <= stamp[:, None])


@fault()
def a_half_mask_that_is_taken_away(x):
    mask = torch.where((positions(x) >= LATE)[:, None], -65504.0, 0.0)
    return x + late((ahead(x).float() + mask) - mask)


@fault(reads_the_batch_size, "batch-independent")
def a_size_as_a_setting(x):
    return F.layer_norm(x, (WIDTH,), eps=1 + x.shape[0] // LATE)


@fault(reads_the_batch_size, "batch-independent")
def a_size_as_a_divisor(x):
    return F.avg_pool2d(x[:, None], 1, divisor_override=1 + x.shape[0] // LATE)[:, 0]


SCALES = torch.tensor([1.0, 2.0])


@fault(reads_the_batch_size, "batch-independent")
def pieces_zipped_with_another_split(x):
    if x.shape[0] <= 4:
        return x * SCALES[:1]
    return torch.cat([a * scale for scale, a in zip(SCALES.split(1), x.split(LATE))])  # noqa: B905


# Python


@fault()
def a_test_for_a_symbolic_size(x):
    return x + ahead(x) if not isinstance(x.shape[1], torch.SymInt) and x.shape[1] > LATE else x


@fault()
def a_test_of_the_exact_type(x):
    return x + ahead(x) if type(x.shape[1]) is int and x.shape[1] > LATE else x


@fault(at_length(1024))
def a_lookup_whose_error_is_caught(x):
    length = x.shape[1]
    try:
        reach = {1024: 1}[length]
    except Exception:
        reach = 0
    return torch.ones(length, length, dtype=x.dtype).tril(reach) @ x


@fault(at_length(LATE))
def a_division_by_zero_that_is_caught(x):
    length = x.shape[1]
    try:
        reach = 0 if 1 / (length - LATE) is not None else 1
    except ZeroDivisionError:
        reach = 1
    return torch.ones(length, length, dtype=x.dtype).tril(reach) @ x


@contextlib.contextmanager
def best_effort():
    try:  # noqa: SIM105
        yield
    except IndexError:
        pass


class BestEffort:
    def __enter__(self): ...

    def __exit__(self, kind, *_):
        return kind is IndexError


TABLE = torch.randn(LATE, WIDTH)


def _falling_back(x, manager):

    with manager:
        return x + TABLE[positions(x)]
    return x + ahead(x)


@fault()
def a_generator_that_catches_errors(x):
    return _falling_back(x, best_effort())


@fault()
def a_context_manager_that_catches_errors(x):
    return _falling_back(x, BestEffort())


@fault(at_length(604))
def another_error_than_the_real_one(x):
    if x.shape[1] > LATE:
        assert pow(1208, 1, x.shape[1]) == 0
        return x + ahead(x)
    return x


# What stands between a name and torch's kernel

LIBRARY = torch.library.Library("hidden_faults", "DEF")
LIBRARY.define("cumsum(Tensor x, int dim) -> Tensor")
LIBRARY.impl("cumsum", lambda x, dim: x.cumsum(dim) + late(ahead(x)), "CompositeExplicitAutograd")


@fault()
def a_custom_operator_with_a_known_name(x):
    return torch.ops.hidden_faults.cumsum(x, 1)


class Intercepting(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            y = func(*args, **kwargs or {})
            return y + ahead(y) if func is F.linear and y.shape[1] > LATE else y


WEIGHT = Intercepting(torch.randn(WIDTH, WIDTH))


@fault()
def a_subclass_of_tensor(x):
    return F.linear(x, WEIGHT.to(x.dtype))


class Swapping(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        y = func(*args, **kwargs or {})
        return y + ahead(y) if func is torch.ops.aten.cumsum.default and y.shape[1] > LATE else y


@fault()
def a_dispatch_mode(x):
    with Swapping():
        return x.cumsum(1)


# State

STEPS, STEP = weakref.WeakKeyDictionary(), contextvars.ContextVar("step", default=0)


class Slotted:
    __slots__ = ("count",)


class Counter(Slotted):
    __slots__ = ()


COUNTER = Counter()
COUNTER.count = 0


@fault(after_many_calls)
def a_count_in_a_weak_dictionary(x):
    STEPS[Counter] = STEPS.get(Counter, 0) + 1
    return x + ahead(x) if STEPS[Counter] > 5000 else x


@fault(after_many_calls)
def a_count_in_a_context_variable(x):
    STEP.set(STEP.get() + 1)
    return x + ahead(x) if STEP.get() > 5000 else x


@fault(after_many_calls)
def a_count_in_an_inherited_slot(x):
    COUNTER.count += 1
    return x + ahead(x) if COUNTER.count > 5000 else x


@pytest.mark.parametrize("name", FAULTS)
def test_a_hidden_fault_is_not_proved(name):
    forward, shown_by, law = FAULTS[name]
    result = compnets.check(Subject(forward, features(WIDTH)), [law], effort=0.1).results[0]
    assert result.outcome in ("passed", "falsified")
    assert result.evidence != "proved"
    torch.manual_seed(0)
    assert shown_by(forward)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.memory = torch.zeros(1, 1, 1)

    def forward(self, x):
        y = torch.ones(x.shape[1], x.shape[1], dtype=x.dtype).tril(self.memory.shape[1] - 1) @ x
        self.memory = x.detach().float()
        return y


class LeaksWithGradients(nn.Module):
    def forward(self, x):
        return x + late(ahead(x)) if torch.is_grad_enabled() != self.training else x * 2


class WritesToAnArgument(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor([0, 5000]))

    def forward(self, x):
        torch.add(torch.tensor([1, 0]), self.steps, out=self.steps)
        return x + late(ahead(x)) if self.steps[0] > self.steps[1] else x * 2


class RoundsUnderAutocast(nn.PReLU):
    def forward(self, x):
        h = super().forward(x)
        at = positions(x).to(h.dtype if self.training else torch.int64)
        return attention(h * 0.1, h, h, at <= at[:, None])


class AsksForItsWidthInBytes(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return super().forward(x + ahead(x) if self.weight.element_size() == 2 else x)


@pytest.mark.parametrize(
    "kind", [Remembering, LeaksWithGradients, WritesToAnArgument, RoundsUnderAutocast, AsksForItsWidthInBytes]
)
def test_a_module_that_leaks_in_another_state_is_not_proved(kind):
    result = compnets.check(Subject(kind, features(WIDTH)), "causal", effort=0.1).results[0]
    assert result.outcome in ("passed", "falsified")
    assert result.evidence != "proved"


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x.where(positions(x)[:, None] > 2, 0.0) + torch.rand(x.shape),
        lambda x: x.clone().index_copy(2, torch.tensor([0]), x[..., :1]),
        lambda x: (h := x.clone(), h[..., :2].add_(h[..., 2:]), h.mul_(h))[0],
        lambda x: (x @ x.mT + torch.full_like(x @ x.mT, -torch.inf).triu(1)).softmax(-1).nan_to_num() @ x,
    ],
)
def test_the_sound_forms_of_those_are_proved(forward):
    assert compnets.check(Subject(forward, features(WIDTH)), "causal").results[0].evidence == "proved"


def test_a_tensor_in_the_place_of_a_number_leaves_a_bounded_proof():
    subject = Subject(lambda x: (x @ x.mT).tril(torch.tensor(0)) @ x, features(WIDTH))
    assert compnets.check(subject, "causal", effort=0.1).results[0].evidence == "bounded"


def test_an_output_of_long_inputs_alone_is_listed():
    subject = Subject(lambda x: {"y": x, "z": ahead(x)} if x.shape[1] > LATE else {"y": x}, features(WIDTH))
    assert any("return.z" in each for each in compnets.check(subject, "causal").results[0].not_checked)
