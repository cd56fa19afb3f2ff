"""What a model holds from before a call, and what it leaves for the next."""

import types

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.nn import functional as F

import compnets
from compnets.engine.proof.trusted.concrete import History
from tests.engine.concrete.attempts import proofs
from tests.engine.concrete.sequences import T, causal, traced


class Gated(nn.Module):
    def __init__(self, hold):
        super().__init__()
        hold(self)

    def forward(self, x):
        return self.gate @ x


@pytest.mark.parametrize(
    ("hold", "proved"),
    [
        (lambda m: m.register_buffer("gate", torch.ones(T, T).tril()), True),
        (lambda m: setattr(m, "gate", torch.ones(T, T).tril()), True),
        (lambda m: m.register_buffer("gate", torch.zeros(T, T)), False),
        (lambda m: setattr(m, "gate", nn.Parameter(torch.eye(T))), False),
        (lambda m: setattr(m, "gate", nn.Parameter(torch.eye(T), requires_grad=False)), False),
        (lambda m: vars(m).update(gate=nn.Parameter(torch.eye(T), requires_grad=False)), False),
        (lambda m: (setattr(m, "own", nn.Parameter(torch.eye(T))), setattr(m, "gate", m.own.data)), False),
    ],
)
def test_only_masks_and_tables_are_constants(hold, proved):
    assert causal(Gated(hold)) == proved
    assert not proved or "gate" in traced(Gated(hold)).assumes[-1]


def _in_place(m, x):
    m.gate += 0.1


def _rebound(m, x):
    m.gate = m.gate + 0.1


def _counter(m, x):
    m.calls = getattr(m, "calls", 0) + 1


def _history(m, x):
    m.history.append(1)


def _nested(m, x):
    m.history[0]["seen"] = True


def _class_counter(m, x):
    type(m).total += 1


def _private_counter(m, x):
    type(m)._Counting__total += 1


def _base_counter(m, x):
    type(m).__base__.total += 1


def _by_name(m, x):
    vars(m)["calls"] = vars(m).get("calls", 0) + 1


def _on_a_tensor(m, x):
    m.gate.calls = 1


def _in_bytes(m, x):
    m.history[1][0] += 1


def _global_counter(m, x):
    global CALLS
    CALLS += 1


def _in_another_module(m, x):
    SETTINGS.step += 1


CALLS, SETTINGS, LIBRARY = 1, types.ModuleType("settings"), {"__name__": "library", "calls": 0}
SETTINGS.__file__, SETTINGS.step = __file__, 0
exec(compile("def count():\n global calls\n calls += 1", "/site-packages/library.py", "exec"), LIBRARY)
UPDATES = [_in_place, _rebound, _counter, _history, _nested, _class_counter, _private_counter, _base_counter]
UPDATES += [_by_name, _on_a_tensor, _in_bytes, _global_counter, _in_another_module]


def test_a_library_keeps_state_in_its_globals():
    count = LIBRARY["count"]
    assert traced(lambda x: count() or x).stop.place.operator == "calls"


@pytest.mark.parametrize("update", UPDATES)
def test_state_is_never_taken_for_a_constant(update):
    class Counting(Gated):
        total = __total = 0

    class Stateful(Counting):
        def forward(self, x):
            out = super().forward(x)
            update(self, x)
            return out

    model = Stateful(lambda m: m.register_buffer("gate", torch.eye(T)))
    model.history = [{}, bytearray(1)]
    assert not causal(model)
    assert torch.equal(model.gate, torch.eye(T)) and not hasattr(model, "calls")


def test_what_training_moves_is_no_constant_in_eval_mode():
    class Averaging(Gated):
        def forward(self, x):
            if self.training:
                self.gate += 0.1
            return super().forward(x)

    model, history = Averaging(lambda m: m.register_buffer("gate", torch.eye(T))), History()
    assert not causal(model.train(), history=history)
    assert not causal(model.eval(), history=history)


def test_an_attribute_that_is_only_written_is_no_state():
    class Recording(nn.Module):
        def forward(self, x):
            self.last = x.cumsum(1)
            return self.last

    model = Recording()
    model(torch.zeros(1, 1, 1))
    assert causal(model)


class Remembers(nn.Module):
    """No single call both changes and reads what makes it look ahead."""

    def __init__(self, change, is_changed):
        super().__init__()
        self.change, self.is_changed = change, is_changed
        self.flag, self.held = False, [torch.tensor([0.0, 1.0])]
        self.register_buffer("gate", torch.tensor([0.0, 1.0]))

    def forward(self, x):
        if self.is_changed(self, x):
            self.change(self)
            return x
        return torch.where(self.flag + self.gate[0] + self.held[0][0] > 0, x.flip(1), x)


CHANGES = {
    "nothing": lambda m: None,
    "a flag": lambda m: setattr(m, "flag", True),
    "a buffer": lambda m: m.gate.add_(1),
    "a tensor in a list": lambda m: m.held[0].add_(1),
}
OCCASIONS = {"in training": lambda m, x: m.training, "on long inputs": lambda m, x: x.shape[1] > 50}


def is_proved(model, **adapters):
    subject = compnets.Subject(model, compnets.features(2, max_len=70), **adapters)
    return all(proofs(subject, "causal", effort=0.1).values())


@pytest.mark.parametrize("occasion", OCCASIONS)
@pytest.mark.parametrize("change", CHANGES)
def test_one_call_may_change_what_another_reads(change, occasion):
    assert is_proved(Remembers(CHANGES[change], OCCASIONS[occasion])) == (change == "nothing")


@pytest.mark.parametrize("in_place", [False, True])
def test_what_a_switch_of_mode_computes_from_weights_is_no_constant(in_place):
    class Fusing(nn.Module):
        def __init__(self):
            super().__init__()
            self.ahead, self.fused = nn.Parameter(torch.zeros(())), torch.tensor([1.0, 0.0])

        def train(self, mode=True):
            fused = F.pad(self.ahead.detach()[None], (1, 0), value=1.0)
            self.fused = self.fused.copy_(fused) if in_place else fused
            return super().train(mode)

        def forward(self, x):
            return self.fused[0] * x + self.fused[1] * x.flip(1)

    assert not is_proved(Fusing())


def counting():
    calls = 0

    def later_leaks(x):
        nonlocal calls
        calls += 1
        return x.flip(1) if calls > 10**6 else x

    return later_leaks


def test_adapters_and_hooks_keep_state_too():
    leak, hooked = counting(), nn.Tanh()
    hooked.register_forward_hook(lambda module, args, y: leak(y))
    assert is_proved(nn.Tanh(), output=lambda y: y + 1)
    assert not is_proved(hooked)
    assert not is_proved(nn.Tanh(), output=leak)
    assert not is_proved(nn.Tanh(), call=torch.no_grad()(lambda model, x: leak(model(x))))
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: leak(y)):
        assert not is_proved(nn.Tanh())


def test_code_from_a_prompt_is_the_users():
    scope = {"seen": [[]]}
    exec(compile("def model(x):\n seen[0].append(1)\n return x", "<stdin>", "exec"), scope)
    assert not causal(scope["model"])
