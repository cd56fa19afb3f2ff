"""Examples as data loaders give them."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn

import compnets
from compnets import Subject
from compnets.engine.sandbox.options import Options
from compnets.laws.check import applicable_laws

transformers = pytest.importorskip("transformers")


def checked(model, example, law, **options):
    subject = Subject(model, example=example, **{"limits": {"time": 10}} | options)
    (result,) = compnets.check(subject, [law], effort=0.05).results
    if result.counterexample:
        assert compnets.replay(result.counterexample.file, subject).outcome == "falsified"
    return result


@dataclass(frozen=True)
class Frozen:
    values: Tensor
    weights: Tensor
    name: str = "first"


class Named(NamedTuple):
    values: Tensor
    weights: Tensor


@pytest.mark.parametrize(
    "kind",
    [
        Frozen,
        Named,
        lambda values, weights: transformers.BatchEncoding({"values": values, "weights": weights}),
        lambda values, weights: transformers.BatchFeature({"values": values, "weights": weights}),
    ],
)
@pytest.mark.parametrize("is_whole", [True, False])
def test_every_tensor_of_a_batch_is_varied(kind, is_whole):
    def model(leaks):
        def fields(values, weights, name=None):
            return (values * (weights.flip(1) if leaks else weights)[..., None]).cumsum(1)

        def whole(batch):
            assert type(batch) is type(example)
            return fields(
                *(batch[key] if hasattr(batch, "keys") else getattr(batch, key) for key in Named._fields)
            )

        return whole if is_whole else fields

    example = kind(torch.randn(2, 5, 3), torch.randn(2, 5))
    prefix = "batch." * is_whole
    axes = {f"{prefix}values": "batch time _"}
    results = [checked(model(leaks), example, "causal", axes=axes) for leaks in (False, True)]
    assert [each.evidence for each in results] == ["proved", "counterexample"], results


@pytest.mark.parametrize("leaks", [False, True])
def test_a_batch_of_graphs(leaks):
    geometric = pytest.importorskip("torch_geometric")

    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = geometric.nn.GraphConv(3, 2)

        def forward(self, data):
            h = self.conv(data.x, data.edge_index, data.edge_weight)
            weights = h.softmax(0) if leaks else geometric.utils.softmax(h, ptr=data.ptr)
            return geometric.nn.global_add_pool(weights * h, data.batch, data.num_graphs)

    edges = torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]])
    graphs = [
        geometric.data.Data(torch.randn(size, 3), edges, y=torch.tensor([1]), edge_weight=torch.randn(4))
        for size in (3, 4, 3)
    ]
    result = checked(
        Pooled(), geometric.data.Batch.from_data_list(graphs), "segment-independent", limits={"node": 12}
    )
    assert result.outcome == ("falsified" if leaks else "passed"), result


def test_a_llama_on_the_batch_of_a_flattening_collator():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": [3, 4, 5]}, {"input_ids": [6, 7, 8, 9]}])
    assert "segment-independent" in applicable_laws(
        Subject(model, example=batch, limits={"time": 8}), Options()
    )
    results = [checked(model, batch | {"use_cache": each}, "segment-independent") for each in (False, True)]
    assert [each.outcome for each in results] == ["passed", "falsified"], results


@pytest.mark.parametrize("shape", [(7, 3), (1, 7, 3)])
@pytest.mark.parametrize("leaks", [False, True])
def test_rows_that_are_packed_by_offsets(shape, leaks):
    def running_sums(x, cu_seqlens, max_seqlen):
        ends = cu_seqlens.tolist()
        assert max_seqlen == cu_seqlens.diff().max()
        pieces = [
            x[..., max(start - leaks, 0) : stop, :].cumsum(-2)[..., start - stop :, :]
            for start, stop in pairwise(ends)
        ]
        return torch.cat(pieces, -2)

    example = {
        "x": torch.randn(shape),
        "cu_seqlens": torch.tensor([0, 3, 7], dtype=torch.int32),
        "max_seqlen": 4,
    }
    report = compnets.check(Subject(running_sums, example=example, limits={"*": 7}), effort=0.05)
    outcomes = {each.law: each.outcome for each in report.results}
    assert outcomes.pop("segment-independent") == ("falsified" if leaks else "passed"), report
    assert set(outcomes.values()) == {"passed"}, report


def with_gaps():
    torch.manual_seed(0)
    series = torch.randn(2, 8, 2)
    series[0, 3, 0] = series[1, 5] = torch.nan
    return series


@pytest.mark.parametrize(
    ("model", "outcome"),
    [
        (lambda x: x * 2, "passed"),  # it only passes through
        (
            lambda x: torch.ones(x.shape[1], x.shape[1]).tril() @ x,
            "passed",
        ),  # it spreads through zero weights
        (lambda x: x.where(~x.isnan(), x.nanmean(1, keepdim=True)), "falsified"),  # only a gap reads ahead
        (lambda x: x.nan_to_num().sqrt(), "inconclusive"),  # the model makes its own
    ],
)
def test_nan_in_the_example_is_missing_data(model, outcome):
    result = checked(model, with_gaps(), "causal", axes={"x": "batch time _"})
    assert result.outcome == outcome, result


@pytest.mark.parametrize("leaks", [False, True])
def test_nan_is_drawn_in_an_input_that_the_model_tests_for_it(leaks):
    def filled(x, extra):
        assert not extra.isnan().any()
        fill = x.nan_to_num().mean(1, keepdim=True) if leaks else 0.0
        return torch.where(x.isnan(), fill, x) + extra

    example = {"x": with_gaps().nan_to_num(0.5), "extra": torch.randn(2, 8, 2)}
    result = checked(filled, example, "causal", axes=dict.fromkeys(example, "batch time _"))
    assert result.outcome == ("falsified" if leaks else "passed"), result


def test_an_input_that_cannot_be_varied_rules_out_a_pass():
    def model(x, gains):
        return x * torch.as_tensor(gains).flip(0)[: x.shape[1], None]

    for gains in (np.arange(5.0), torch.randn(5)):
        example = {"x": torch.randn(2, 5, 3), "gains": gains}
        result = checked(model, example, "causal", axes={"x": "batch time _"}, limits={})
        assert result.outcome != "passed" and (result.counterexample or "gains seems" in result.message), (
            result
        )


def test_a_size_that_only_happens_to_be_the_length():
    example = {"x": torch.randn(2, 3, 3), "gains": np.ones(3, dtype="float32")}
    result = checked(
        lambda x, gains: x * torch.as_tensor(gains), example, "causal", axes={"x": "batch time _"}
    )
    assert result.outcome == "passed" and any("numbers in gains" in each for each in result.not_checked)
