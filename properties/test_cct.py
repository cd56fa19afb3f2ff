"""CCT's laws, for each component and for the whole, beside the leaking variants that they must catch."""

from functools import partial
from itertools import combinations

import pytest
import torch
from torch.nn import functional as F

import compnets
from compnets.models import CCT, SmallGPT

pytestmark = pytest.mark.cct

INPUTS = compnets.tokens(12, max_len=40)
GATED = ("self-model", "dashboard")  # they reach the logits only through the concordance gate


def small(*active, causal=True, layers=1):
    model = CCT(
        SmallGPT(12, width=16, layers=layers, positions=16), causal=causal
    )  # 40 tokens are three windows
    model.activate(active or CCT.components)
    return model


def awake(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model.eval()


def backbone(model, x):
    return torch.cat([model.backbone(piece) for piece in x.split(model.window, dim=1)], dim=1)


ALONE = [
    compnets.Subject(partial(small, name, *["concordance"] * (name in GATED)), INPUTS, name=name)
    for name in CCT.components
    if name != "concordance"
]
WHOLE = compnets.Subject(partial(small, layers=2), INPUTS, name="cct")


@compnets.parametrize_with_laws(ALONE, ["causal", "batch-independent"], effort=0.1)
def test_each_component(case):
    case.run()


@compnets.parametrize_with_laws(
    WHOLE,
    [
        "causal",
        "batch-independent",
        "deterministic",  # no state outlives a call
        "live",
        "device-agnostic",
        compnets.Passthrough(reference=backbone),
    ],
    effort=0.1,
)
def test_the_whole(case):
    case.run()


def test_the_master_bypass_is_the_backbone_and_each_bypass_matters():
    model, x = awake(small(layers=2)), torch.randint(12, (3, 16))
    with model.bypassing():
        assert torch.equal(model(x), model.backbone(x))
    whole = model(x)
    for name in CCT.components:
        with model.bypassing(name):
            assert not torch.allclose(model(x), whole), name


def test_state_is_explicit_and_carries_between_windows():
    model, x = awake(small()), torch.randint(12, (3, 48))
    first = model.run(x[:, :32])
    torch.testing.assert_close(model.run(x[:, 32:], first.state).logits, model(x)[:, 32:])
    assert not torch.allclose(model.run(x[:, 32:]).logits, model(x)[:, 32:])


def test_no_gradient_leaves_the_self_model_for_the_stream():
    model = awake(small(layers=2))
    terms = model.run(
        torch.randint(12, (3, 16)), terms=["self-model", "autonomy", "competence", "relatedness"]
    ).terms
    sum(values.sum() for values in terms.values()).backward()
    reached = {name for name, p in model.named_parameters() if p.grad is not None}
    assert reached == {name for name, _ in model.named_parameters() if "self-model" in name}


@pytest.mark.parametrize("loss", ["sheaf", "adjunction", "curvature", "precision", "top-down"])
def test_each_loss_is_off_unless_asked_for_and_trains_its_part(loss):
    model, x = awake(small()), torch.randint(12, (3, 16))
    assert not model.run(x).terms
    model.run(x, terms=[loss]).terms[loss].sum().backward()
    part = loss if loss in CCT.components else "geometry"
    assert any(part in name and p.grad is not None and p.grad.any() for name, p in model.named_parameters())


@pytest.mark.parametrize("causal", [True, False])
def test_the_fast_messages_are_the_plain_ones(causal):
    part, points = small(causal=causal).layers[0].geometry.double(), torch.randn(1, 12, 8).double()
    x = points[0]
    near = [
        sorted((j for j in range(t if causal else 12) if j != t), key=lambda j: float((x[t] - x[j]).norm()))[
            :6
        ]
        for t in range(12)
    ]

    def mean(first, second, simplices):
        messages = [second(first(x[list(simplex)].flatten()).relu()) for simplex in simplices]
        return sum(messages, torch.zeros(8)) / max(len(messages), 1)

    edges = [mean(part.edge_in, part.edge_out, [(t, j) for j in near[t]]) for t in range(12)]
    closed = [
        [(t, i, j) for i, j in combinations(near[t], 2) if i in near[j] or j in near[i]] for t in range(12)
    ]
    triangles = [mean(part.triangle_in, part.triangle_out, each).double() for each in closed]
    found = part.neighbours(points)
    torch.testing.assert_close(part.edges(points, *found)[0], torch.stack(edges))
    torch.testing.assert_close(part.triangles(points, *found)[0], torch.stack(triangles))


def test_memory_and_prediction_stay_in_float32_under_autocast():
    model, seen = awake(small()), set()
    for layer in (
        model.layers[0].memory.project,
        model.layers[0].precision.precision,
        model.layers[0].geometry.gate,
    ):
        layer.register_forward_hook(lambda layer, _, output: seen.add((layer, output.dtype)))
    with torch.autocast("cpu", torch.bfloat16):
        assert model(torch.randint(12, (2, 20))).isfinite().all()
    assert {layer for layer, dtype in seen if dtype == torch.bfloat16} == {model.layers[0].geometry.gate}


def top_k_before_masking(layer):
    def neighbours(points):
        near = torch.cdist(points, points).topk(min(6, points.shape[1]), largest=False).indices
        return near, near < torch.arange(points.shape[1])[:, None]

    layer.geometry.neighbours = neighbours


def triangles_message_every_vertex(layer):
    newest = layer.geometry.triangles

    def triangles(points, near, real):
        sent = newest(points, near, real)
        return sent + (F.one_hot(near, points.shape[1]) * real[..., None]).sum(2).to(sent).mT @ sent

    layer.geometry.triangles = triangles


def capped_triangles(layer):
    """The first 64 of a batch, row after row."""
    uncapped = layer.geometry.triangles

    def triangles(points, near, real):
        sent = uncapped(points, near, real)
        counts = sent.any(-1).flatten().cumsum(0).view(*sent.shape[:2], 1)
        return sent * (counts <= 64)

    layer.geometry.triangles = triangles


def memory_writes_first(layer):
    layer.memory.visible = lambda hidden: torch.ones(hidden.shape[1], hidden.shape[1], dtype=torch.bool)


def unmasked(layer):
    layer.geometry.causal = False


@pytest.mark.parametrize(
    ("fault", "law", "part"),
    [
        (unmasked, "causal", "geometry"),
        (top_k_before_masking, "causal", "geometry"),
        (triangles_message_every_vertex, "causal", "geometry"),
        (capped_triangles, "batch-independent", "geometry"),
        (memory_writes_first, "causal", "memory"),
    ],
)
def test_each_leak_hides_at_passthrough_and_is_caught(fault, law, part):
    model, x = small(part), torch.randint(12, (8, 16))
    fault(model.layers[0])
    assert torch.equal(model(x), model.backbone(x))
    (result,) = compnets.check(compnets.Subject(model, INPUTS), law).results
    assert (result.outcome, result.counterexample.weights) == ("falsified", "perturbed")
    assert result.counterexample.submodule == f"layers.0.{part}"
