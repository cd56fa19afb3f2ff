"""Models of torch-geometric and e3nn, with one Subject and no adapter. Each has a broken twin."""

import pytest
import torch
from torch import nn

import compnets
from tests.example_zoo import GRAPH_AXES, graphs

pytestmark = pytest.mark.filterwarnings("ignore")


class GraphNetwork(nn.Module):
    def __init__(self, layer, fault=None):
        from torch_geometric import nn as geometric

        super().__init__()
        self.first, self.second = getattr(geometric, layer)(4, 6), getattr(geometric, layer)(6, 3)
        self.norm, self.pool, self.fault = geometric.GraphNorm(6), geometric.global_mean_pool, fault

    def forward(self, x, edge_index, batch):
        h = self.norm(self.first(x, edge_index), None if self.fault == "norm" else batch).tanh()
        h = self.second(h, edge_index.sort(0).values if self.fault == "order" else edge_index)
        return {"nodes": h, "graphs": self.pool(h, batch)}


class PointNetwork(nn.Module):
    axes = {"pos": "node xyz", "return.energy": "node _", "return.forces": "node xyz"}

    def __init__(self, faulty):
        from e3nn import o3

        super().__init__()
        self.harmonics = o3.SphericalHarmonics([0, 1, 2], normalize=False)
        irreps = self.harmonics.irreps_out
        self.product = o3.FullyConnectedTensorProduct(irreps, irreps, "2x0e + 1x1o")
        self.gate = nn.Tanh() if faulty else nn.Identity()

    def forward(self, pos):
        edges = self.harmonics(pos[:, None] - pos)
        features = self.product(edges.mean(1)[:, None], edges).mean(1)
        return {"energy": features[:, :2], "forces": self.gate(features[:, 2:])}


def caught(subject, law):
    (result,) = compnets.check(subject, [law]).results
    assert result.outcome == "falsified", result
    assert compnets.replay(result.counterexample.file, subject).outcome == "falsified"
    return result.counterexample


@pytest.mark.parametrize("axes", [GRAPH_AXES, None], ids=["named", "inferred"])
@pytest.mark.parametrize("layer", ["GCNConv", "GATConv"])
def test_a_graph_network(layer, axes):
    def subject(fault=None):
        return compnets.Subject(lambda: GraphNetwork(layer, fault), example=graphs(), axes=axes)

    compnets.check(subject(), ["permutation-equivariant", "segment-independent"]).raise_for_failure()
    found = caught(subject("order"), "permutation-equivariant")
    assert found.submodule.startswith("second") and found.sizes["node"] <= 3
    found = caught(subject("norm"), "segment-independent")
    assert (found.submodule, found.sizes["graph"]) == ("norm", 2)


def test_an_e3nn_network():
    def subject(faulty):
        example = {"pos": torch.randn(5, 3)}
        return compnets.Subject(lambda: PointNetwork(faulty), example=example, axes=PointNetwork.axes)

    laws = [compnets.RotationEquivariant(reflections=True), compnets.TranslationInvariant("pos")]
    compnets.check(subject(False), [*laws, "permutation-equivariant"]).raise_for_failure()
    found = caught(subject(True), "rotation-equivariant")
    assert (found.submodule, found.sizes["node"]) == ("gate", 2) and found.element
