"""The kernels that only CUDA takes, without a card: a dry trace needs their shapes alone."""

import pytest
import torch

from compnets.engine.proof.trusted.concrete import trace

aten = torch.ops.aten
ROWS, LENGTH, WIDTH = 3, 5, 2
STEPS = torch.arange(LENGTH)


def reach(forward, x, labels, *others):
    found = trace(forward, labelled=[(x, labels)], arbitrary=others, dry=True)
    assert not found.stop, found.stop
    return found.outputs


def test_dropout_keeps_the_zeros_of_a_causal_mask():
    x = torch.randn(LENGTH, WIDTH)
    y = reach(lambda: torch.native_dropout((x @ x.T).tril(), 0.5, True)[0] @ x, x, STEPS[:, None])
    assert y.within(0, STEPS[:, None]).all()


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_mixes_rows_in_training_alone(training):
    x, settings = torch.randn(ROWS, WIDTH, LENGTH), torch.rand(4, WIDTH).unbind()
    rows = torch.arange(ROWS)[:, None, None]
    y = reach(lambda: aten.cudnn_batch_norm(x, *settings, training, 0.1, 1e-5)[0], x, rows, *settings)
    assert bool(y.within(rows, rows).all()) != training


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("both_ways", [False, True])
def test_a_recurrent_stack_reads_its_own_row_and_in_one_direction_only_the_past(batch_first, both_ways):
    rows, steps = torch.meshgrid(torch.arange(ROWS), STEPS, indexing="ij")
    rows, steps = ((each if batch_first else each.T)[..., None] for each in (rows, steps))
    x, start, weight = (
        torch.randn(*rows.shape[:2], WIDTH),
        torch.randn(1 + both_ways, ROWS, WIDTH),
        torch.randn(9),
    )

    def forward():
        gru = 3
        return aten._cudnn_rnn(
            x, [weight], 1, weight, start, None, gru, WIDTH, 0, 1, batch_first, 0, False, both_ways, [], None
        )[0]

    assert reach(forward, x, rows, start, weight).within(rows, rows).all()
    assert bool(reach(forward, x, steps, start, weight).within(0, steps).all()) != both_ways


def test_the_fused_gates_of_a_cell_read_their_own_row():
    gates, hidden, cell = torch.randn(ROWS, 4 * WIDTH), torch.randn(ROWS, 4 * WIDTH), torch.randn(ROWS, WIDTH)
    rows, bias = torch.arange(ROWS)[:, None], torch.randn(4 * WIDTH)
    y = reach(
        lambda: aten._thnn_fused_lstm_cell(gates, hidden, cell, bias, bias)[0],
        gates,
        rows,
        hidden,
        cell,
        bias,
    )
    assert y.within(rows, rows).all() and (y.high == rows).all()
