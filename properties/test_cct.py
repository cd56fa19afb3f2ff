"""CCT's laws, for each component and for the whole, beside the leaking variants that they must catch."""

from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

import compnets
from compnets.models import CCT, SmallGPT

pytestmark = pytest.mark.cct

INPUTS = compnets.tokens(12, max_len=20)  # two windows


def small(*active, causal=True, layers=1):
    model = CCT(SmallGPT(12, width=16, layers=layers, positions=16), causal=causal)
    model.activate(active or CCT.components)
    return model


def awake(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model.eval()


def backbone(model, x):
    return torch.cat([model.backbone(piece) for piece in x.split(model.window, dim=1)], dim=1)


WHOLE = compnets.Subject(small, INPUTS, name="cct")


few = settings(max_examples=10)
seeds = st.integers(0, 2**32)


@st.composite
def models(draw, including=(), causal=True, woken=True):
    """Any width, depth, window and subset of the components, by default far from passthrough."""
    torch.manual_seed(draw(seeds))
    width, layers = draw(st.sampled_from([16, 32])), draw(st.integers(1, 2))
    gpt = SmallGPT(12, width=width, layers=layers, positions=16)
    model = CCT(gpt, causal=causal, window=draw(st.sampled_from([16, 9, 3])))
    left_out = draw(st.sets(st.sampled_from(list(CCT.components))))
    model.activate({*CCT.components} - left_out | {*including})
    return (awake(model) if woken else model).double().train(draw(st.booleans())).requires_grad_(False)


@st.composite
def inputs(draw, rows=None):
    shape = (rows or draw(st.integers(1, 4)), draw(st.integers(2, 24)))
    return torch.randint(12, shape, generator=torch.Generator().manual_seed(draw(seeds)))


def reads_no_later_token(model, x, share):
    cut = 1 + int(share * (x.shape[1] - 1))
    other = torch.cat([x[:, :cut], (x[:, cut:] + 1 + torch.arange(x.shape[1] - cut) % 11) % 12], dim=1)
    torch.testing.assert_close(model(other)[:, :cut], model(x)[:, :cut])


def reads_no_other_row(model, x, share):
    row = int(share * len(x))
    torch.testing.assert_close(model(x)[row], model(x[row : row + 1])[0])


shares = st.integers(0, 9).map(lambda tenths: tenths / 10)


@settings(max_examples=25)
@given(models(), inputs(), shares)
def test_any_subset_of_the_components_is_causal_and_keeps_rows_apart(model, x, share):
    reads_no_later_token(model, x, share)
    reads_no_other_row(model, x, share)


@few
@given(st.booleans().flatmap(lambda causal: models(causal=causal, woken=False)), inputs())
def test_any_subset_starts_at_passthrough(model, x):
    assert torch.equal(model(x), backbone(model, x))


@few
@given(models(), inputs())
def test_the_master_bypass_is_the_backbone(model, x):
    with model.bypassing():
        assert torch.equal(model(x), backbone(model, x))


@few
@given(models(), inputs(), shares)
def test_a_text_goes_on_from_its_state_after_any_window(model, x, share):
    x = torch.cat([x] * model.window, dim=1)[:, : model.window + x.shape[1]]
    cut = model.window * (1 + int(share * ((x.shape[1] - 1) // model.window)))
    torch.testing.assert_close(model.run(x[:, cut:], model.run(x[:, :cut]).state).logits, model(x)[:, cut:])


@settings(max_examples=4)
@given(models(), inputs())
def test_a_checkpoint_gives_the_same_model(tmp_path_factory, model, x):
    model.save(folder := tmp_path_factory.mktemp("cct"))
    torch.testing.assert_close(CCT.load(folder)(x), model(x))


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


def test_each_bypass_matters():
    model, x = awake(small(layers=2)), torch.randint(12, (3, 16))
    whole = model(x)
    for name in CCT.components:
        with model.bypassing(name):
            assert not torch.allclose(model(x), whole), name


def test_the_state_matters():
    model, x = awake(small()), torch.randint(12, (3, 48))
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


@few
@given(st.booleans(), st.integers(1, 12), seeds)
def test_the_fast_messages_are_the_plain_ones(causal, length, seed):
    torch.manual_seed(seed)
    part, points = small(causal=causal).layers[0].geometry.double(), torch.randn(1, length, 8).double()
    x = points[0]
    near = [
        sorted(
            (j for j in range(t if causal else length) if j != t), key=lambda j: float((x[t] - x[j]).norm())
        )[:6]
        for t in range(length)
    ]

    def mean(first, second, simplices):
        messages = [second(first(x[list(simplex)].flatten()).relu()) for simplex in simplices]
        return sum(messages, torch.zeros(8).double()) / max(len(messages), 1)

    edges = [mean(part.edge_in, part.edge_out, [(t, j) for j in near[t]]) for t in range(length)]
    closed = [
        [(t, i, j) for i, j in combinations(near[t], 2) if i in near[j] or j in near[i]]
        for t in range(length)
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
    def neighbours(points, kept):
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


FAULTS = pytest.mark.parametrize(
    ("fault", "law", "part"),
    [
        (unmasked, "causal", "geometry"),
        (top_k_before_masking, "causal", "geometry"),
        (triangles_message_every_vertex, "causal", "geometry"),
        (capped_triangles, "batch-independent", "geometry"),
        (memory_writes_first, "causal", "memory"),
    ],
)


@FAULTS
def test_each_leak_fails_the_property(refuted, fault, law, part):
    def of_the_twin(model, x, share):
        fault(model.layers[0])
        (reads_no_later_token if law == "causal" else reads_no_other_row)(model, x, share)

    refuted(of_the_twin, models(including=[part]), inputs(rows=8), shares)


@FAULTS
def test_each_leak_hides_at_passthrough_and_is_caught(fault, law, part):
    model, x = small(part), torch.randint(12, (8, 16))
    fault(model.layers[0])
    assert torch.equal(model(x), model.backbone(x))
    (result,) = compnets.check(compnets.Subject(model, INPUTS), law, effort=0.1).results
    assert (result.outcome, result.counterexample.weights) == ("falsified", "perturbed")
    assert result.counterexample.submodule == f"layers.0.{part}"
