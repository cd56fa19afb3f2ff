"""The paper's loop decoders and their training, against what it states and against plain references."""

from dataclasses import replace

import pytest
import torch

from compnets.models import LoopDecoder
from compnets.protocols import Cell
from compnets.tasks import chamfer
from falsifiers import _loop_arms
from falsifiers._loop_arms import Protocol, training_chamfer
from falsifiers._loop_models import DECODERS, Words
from falsifiers._loop_targets import Targets, resampled, text


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("spread", [1, 0.02], ids=["apart", "nearly equal"])
def test_the_fast_chamfer_is_the_plain_one(spread):
    first = torch.randn(9, 64, 4, requires_grad=True)
    second = first.detach().flip(1) + spread * torch.randn(9, 64, 4)
    fast, plain = training_chamfer(first, second), chamfer(first, second).mean()
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, first) for each in (fast, plain)))


@pytest.mark.parametrize(
    ("name", "thousands"),
    [
        ("transformer", 585),
        ("cover", 205),
        ("transport attention", 585),
        ("transport", 170),
        ("homotopy", 195),
    ],
)
def test_the_sizes_are_table_1s(name, thousands):
    assert sum(p.numel() for p in DECODERS[name]("torus").parameters()) == pytest.approx(
        1000 * thousands, abs=1000
    )


@pytest.mark.parametrize("space", ["wedge", "torus", "klein"])
def test_the_targets_are_in_their_words_classes(space):
    reader, targets = LoopDecoder(space, cells=False), Targets(space)
    for word in targets.training_words() + targets.test_words(6, "all", 5):
        assert reader.equal(reader.read(targets.exact(word)), text(word))


@pytest.mark.parametrize(
    ("space", "name"),
    [("wedge", "transport"), ("klein", "transport"), ("klein", "homotopy"), ("klein", "transformer")]
    + [("torus", name) for name in ("transport", "cover", "transformer", "transport attention")],
)
@torch.no_grad()
def test_a_constrained_decoder_winds_as_its_word_does_whatever_else_is_in_the_batch(space, name):
    reader, words, model = (
        LoopDecoder(space, cells=False),
        Targets(space).training_words(),
        DECODERS[name](space),
    )
    for parameter in model.parameters():
        parameter *= 0.5  # so that every step is short enough to read
    for word, loop in zip(words, model(Words(space, words)), strict=True):
        torch.testing.assert_close(loop, model(Words(space, [word]))[0], atol=1e-4, rtol=0)
        assert reader.equal(reader.read(loop, tolerance=0.05), text(word))


@pytest.mark.parametrize(("space", "last"), [("torus", (0, 1)), ("klein", (2, 1))])
@torch.no_grad()
def test_the_homotopy_joins_the_two_sides_of_the_relation(space, last):
    model, plain = DECODERS["homotopy"](space), DECODERS["transport, in order"](space)
    plain.generators = model.generators
    torch.testing.assert_close(
        model.frames(torch.tensor([0.0, 1])), plain(Words(space, [(1, 0), last])), atol=1e-4, rtol=0
    )


def test_the_klein_homotopy_is_trained_by_ba_alone():
    model = DECODERS["homotopy"]("klein")
    for word in Targets("klein").training_words():
        total = model(Words("klein", [word, (0, 0, 0)]))[0].square().sum()
        assert torch.autograd.grad(total, model.cell[0].weight)[0].any() == (word == (1, 0))


@pytest.mark.parametrize(("rate", "epochs"), [(0.0, 4), (1e-3, 8)], ids=["flat", "improving"])
def test_training_stops_once_patience_runs_out(monkeypatch, rate, epochs):
    monkeypatch.setattr(_loop_arms, "_PATIENCE", 3)
    protocol = replace(Protocol("wedge", gap=2, epochs=8, samples=1), rate=rate)
    pool = resampled(protocol.targets.exact((0,)), 64)[None]
    cell, model = Cell("arm", 0, torch.device("cpu")), DECODERS["GRU"]("wedge")
    curve = protocol._train(cell, model, Words("wedge", [(0,)]), pool)
    assert [epoch for epoch, _ in curve] == list(range(epochs + 1))
    assert curve[1][1] == pytest.approx(curve[0][1])  # the first epoch's one step sees the initial weights
