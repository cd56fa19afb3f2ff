"""Laws, proofs and plain forwards on a card, each against what is known or against the CPU."""

import torch
from torch.utils._pytree import tree_leaves

import compnets
from compnets._support.devices import turn_off_tf32
from compnets._support.randomness import seeded
from compnets.subjects.modules import build
from compnets.targets.built_ins import BUILT_INS
from tests import example_zoo, shipping_zoo, zoo

PAIRS = zoo.PAIRS | example_zoo.PAIRS | shipping_zoo.PAIRS
AGREEMENT = 1e-3  # relative, in float32: far above rounding, and below what TF32 or a wrong kernel gives
LENGTH = 24  # whole tiles of C-Former


def verdicts(name, device, effort=1.0):
    """The results for a faulty model and for its twin."""
    pair = PAIRS[name]
    for faulty in (True, False):
        law = pair.law_for(faulty) if isinstance(pair, shipping_zoo.Pair) else pair.law
        yield from compnets.check(pair.subject(faulty), [law], effort=effort, device=device).results


def fault_and_twin(name, device):
    fault, twin = verdicts(name, device)
    assert (fault.outcome, twin.outcome) == ("falsified", "passed"), f"{fault}\n{twin}"
    return {"fault": fault.evidence, "twin": twin.evidence}


def built_in(effort, name, device):
    """Some built-in models break their laws, so the CPU says what to expect."""
    reports = {
        where: compnets.check(BUILT_INS[name], effort=effort, device=where) for where in {"cpu", device}
    }
    figures = {}
    for here, there in zip(reports["cpu"].results, reports[device].results, strict=True):
        assert here.outcome == there.outcome != "error", f"on the CPU: {here}\non {device}: {there}"
        assert here.evidence == there.evidence, f"on the CPU: {here}\non {device}: {there}"
        figures[here.law] = {"cpu": here.evidence, device: there.evidence}
    return figures


def agreement(name, device):
    """The outputs and the gradients, at weights that are moved so that no branch is at zero."""
    turn_off_tf32()
    here, there = (_outputs_and_gradients(BUILT_INS[name], where) for where in ("cpu", device))
    errors = {key: float((here[key] - there[key]).norm() / here[key].norm()) for key in here}
    assert all(error < AGREEMENT for error in errors.values()), f"relative errors: {errors}"
    return errors


def _outputs_and_gradients(subject, device):
    with seeded(0), torch.no_grad():
        model = build(subject.model).eval()
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    for part in model.modules():
        if isinstance(part, torch.nn.RNNBase):  # cuDNN has no backward in eval mode
            part.train()
    tokens = subject.inputs.draw(3, LENGTH, seed=0)[0]
    outputs = _joined(tree_leaves(model.to(device)(tokens.to(device))))
    outputs.square().mean().backward()
    gradients = _joined(p.grad for p in model.parameters() if p.grad is not None)
    return {"outputs": outputs.detach().cpu(), "gradients": gradients.cpu()}


def _joined(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])
