"""The trivial baselines, the data, the loss and the optimiser on which the verdicts stand."""

import math

import torch

from compnets.protocols import Cell, train
from falsifiers._cct_top import head_loss
from falsifiers._classifier_data import Task, circulation, data_of, outermost_operation, shortcuts
from falsifiers._muon import Muon


def test_the_frozen_heads_loss_and_gradient_are_cross_entropys():
    torch.manual_seed(0)
    hidden, head, targets = (
        torch.randn(300, 8, requires_grad=True),
        torch.randn(50, 8),
        torch.randint(50, (300,)),
    )
    fast, plain = (
        head_loss(hidden, head, targets),
        torch.nn.functional.cross_entropy(hidden @ head.T, targets),
    )
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, hidden) for each in (fast, plain)))


def test_the_listops_shortcuts_ignore_inner_operations():
    minimum_of_5_and_a_maximum = torch.tensor([[12, 1 + 5, 11, 1 + 2, 1 + 9, 15, 15, 0]])
    assert [int(outermost_operation(minimum_of_5_and_a_maximum, nested=n)) for n in (False, True)] == [5, 2]


def test_circulation_changes_sign_in_a_mirror():
    def winding(tokens):
        phases = torch.polar(torch.ones(tokens.shape), math.tau * tokens / 9)
        return ((phases.roll(-1, dims=1) / phases).angle().sum(1) / math.tau).round()

    tokens, labels = circulation(300, 6)
    assert torch.equal(winding(tokens), 2.0 * labels - 1) and torch.equal(
        winding(tokens.flip(1)), 1.0 - 2 * labels
    )


def test_no_input_is_in_two_splits_and_the_marks_of_a_path_give_nothing_away():
    task = Task("pathfinder", 49, 5, examples=600, tested=300)
    data = data_of(task)
    inputs = torch.cat([data.training[0].unique(dim=0), data.validation[0], data.test[0]])
    assert len(inputs.unique(dim=0)) == len(inputs)
    assert max(shortcuts(task).values()) < 0.6


def test_muon_learns_and_resumes_as_if_it_had_not_stopped(tmp_path):
    def fit(steps, folder):
        torch.manual_seed(0)
        model = torch.nn.Linear(6, 3)
        optimizer = Muon([model.weight], 0.05, [{"params": [model.bias], "lr": 0.05}])
        history = train(
            Cell("arm", 0, torch.device("cpu"), folder, 0.0),
            model,
            lambda step: torch.randn(32, 6),
            lambda model, x: (model(x) - x[:, :3] - 1).square().mean(),
            steps=steps,
            optimizer=optimizer,
        )
        return model.weight, history.losses[-1][1]

    fit(15, tmp_path)
    (resumed, _), (whole, loss) = fit(40, tmp_path), fit(40, None)
    assert torch.equal(resumed, whole) and loss < 0.1
