"""Each pattern law tells a faulty model from its twin, and proves the twin at every size."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import compnets
from compnets import Causal, Independent, Local, PaddingInvariant, Reads, SegmentIndependent, Subject

WIDTH = 4
BT, BTW = "batch time", "batch time _"


class Attention(nn.Module):
    def __init__(self, pattern, fill=-math.inf):
        super().__init__()
        self.pattern, self.fill, self.query = pattern, fill, nn.Linear(WIDTH, WIDTH)

    def forward(self, x, **others):
        at = torch.arange(x.shape[1])
        keep, scores = self.pattern(at[:, None], at, **others), self.query(x) @ x.mT
        fill = torch.finfo(x.dtype).min if self.fill is None else self.fill
        return scores.masked_fill(~keep, fill).softmax(-1) @ x


def result(model, law, **options):
    subject = model if isinstance(model, Subject) else Subject(model, compnets.features(WIDTH))
    (found,) = compnets.check(subject, [law], effort=0.1, **options).results
    return found


def with_inputs(model, **others):
    axes = {"x": BTW} | {name: BT if value.ndim == 2 else "_" for name, value in others.items()}
    rows, length = next((value.shape for value in others.values() if value.ndim == 2), (1, 6))
    return Subject(model, example={"x": torch.randn(rows, length, WIDTH), **others}, axes=axes)


def in_chunks(size):
    return lambda q, k: k // size <= q // size


# A law, a pattern that obeys it, and one that reads a little more.
PATTERNS = {
    "lookahead": (Causal(lookahead=3), lambda q, k: k <= q + 3, lambda q, k: k <= q + 4),
    "chunk": (Causal(chunk=16), in_chunks(16), lambda q, k: k // 16 <= (q + 1) // 16),
    "prefix": (Causal(prefix=90), lambda q, k: (k <= q) | (k < 90), lambda q, k: (k <= q) | (k <= 90)),
    "local": (Local(5), lambda q, k: (q - k).abs() <= 5, lambda q, k: (q - k).abs() <= 6),
    "dilated": (
        Reads(lambda q, k: (q - k) % 3 == 0),
        lambda q, k: q % 3 == k % 3,
        lambda q, k: (q % 3 == k % 3) | (k == q + 700),
    ),
    "flex": (Reads(lambda b, h, q, k: k // 4 <= q // 4), in_chunks(4), in_chunks(8)),
    "axis": (Independent("time"), lambda q, k: q == k, lambda q, k: (q == k) | (k == 0)),
    "wrapping": (Causal(), lambda q, k: k <= q, lambda q, k: k % 1500 <= q % 1500),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_is_proved_and_a_wider_one_is_falsified(name):
    law, sound, faulty = PATTERNS[name]
    assert result(Attention(sound), law).evidence == "proved"
    subject = Subject(Attention(faulty), compnets.features(WIDTH))
    found = result(subject, law)
    assert found.outcome == "falsified", found
    assert compnets.replay(found.counterexample.file, subject, law=law).outcome == "falsified"


def test_a_fault_too_large_to_run_is_inconclusive_and_names_its_size_and_line():
    found = result(Attention(lambda q, k: k % 2**20 <= q % 2**20), "causal")
    assert found.outcome == "inconclusive"
    assert "time 1,048,577" in found.message and "test_patterns.py, line" in found.message


def test_past_the_users_own_limit_the_proof_is_bounded():
    subject = Subject(Attention(lambda q, k: k % 64 <= q % 64), compnets.features(WIDTH, max_len=32))
    assert result(subject, "causal").evidence == "bounded"
    assert result(subject, "causal", require_proof=True).outcome == "inconclusive"
    assert result(subject, "causal", require_proof="bounded").outcome == "passed"


def test_a_pinned_size_leaves_the_proof_bounded_and_names_the_line():
    found = result(lambda x: torch.stack([x[:, : t + 1].sum(1) for t in range(x.shape[1])], 1), "causal")
    assert found.evidence == "bounded"
    assert "pins the size of time" in str(found) and "test_patterns.py, line" in str(found)


@pytest.mark.parametrize(("shift", "evidence"), [(1, "proved"), (0, "counterexample")])
def test_strict(shift, evidence):
    assert (
        result(lambda x: F.pad(x.cumsum(1), (0, 0, shift, -shift)), Causal(strict=True)).evidence == evidence
    )


@pytest.mark.parametrize(
    ("both", "evidence"), [(torch.logical_and, "proved"), (torch.logical_or, "counterexample")]
)
def test_a_pattern_may_use_other_inputs(both, evidence):
    model = Attention(lambda q, k, is_image: (k <= q) | both(is_image[:, :, None], is_image[:, None]))
    subject = with_inputs(model, is_image=torch.tensor([[0, 1, 1, 0, 0], [1, 1, 0, 0, 1]]).bool())
    law = Reads(lambda q, k, is_image: (k <= q) | (is_image[q] & is_image[k]))
    assert result(subject, law).evidence == evidence


@pytest.mark.parametrize(("window", "outcome"), [(40, "passed"), (39, "falsified")])
def test_exactly_catches_a_mask_that_is_too_tight(window, outcome):
    model = Attention(lambda q, k: (k <= q) & (q - k < window))
    assert result(model, Reads(lambda q, k: (k <= q) & (q - k < 40), exactly=True)).outcome == outcome


def test_exactly_does_not_accuse_an_influence_that_fades():
    subject = Subject(
        nn.GRU(WIDTH, WIDTH, batch_first=True), compnets.features(WIDTH, 200), output=lambda y: y[0]
    )
    assert result(subject, Causal(exactly=True)).outcome == "passed"


@pytest.mark.parametrize("name", ["lookahead", "chunk", "prefix"])
def test_a_plain_leak_names_the_law_that_would_hold(name):
    law, pattern, _ = PATTERNS[name]
    (option,) = law._options().items()
    assert "Causal({}={})".format(*option) in result(Attention(pattern), "causal").message


class Readout(nn.Module):
    def __init__(self, leaks):
        super().__init__()
        self.leaks, self.body, self.readout = leaks, nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        action = self.body(x).mean(1) + self.readout
        return {"observations": self.body(x) + (action[:, None] if self.leaks else 0), "action": action}


@pytest.mark.parametrize(("leaks", "evidence"), [(False, "proved"), (True, "counterexample")])
def test_outputs_independent_of_a_parameter(leaks, evidence):
    assert (
        result(Readout(leaks), Independent(of=["readout"], outputs=["return.observations"])).evidence
        == evidence
    )


IDS = torch.tensor([[0, 0, 0, 1, 1, 2]])
TOLD = {
    "positions": (torch.tensor([[0, 1, 2, 0, 1, 0]]), lambda told: (told == 0).cumsum(1)),
    "starts": (torch.tensor([[1, 0, 0, 1, 0, 1]]).bool(), lambda told: told.cumsum(1)),
    "ends": (torch.tensor([[0, 0, 1, 0, 1, 0]]).bool(), lambda told: told.cumsum(1) - told.long()),
    "offsets": (
        torch.tensor([0, 3, 5, 6]),
        lambda told: torch.bucketize(torch.arange(int(told[-1])), told, right=True)[None],
    ),
}


@pytest.mark.parametrize("form", TOLD)
@pytest.mark.parametrize(("late", "outcome"), [(0, "passed"), (1, "falsified")])
def test_segments_in_each_form(form, late, outcome):
    told, ids_of = TOLD[form]

    def pattern(q, k, told):
        ids = ids_of(told)
        return (q == k) | (ids[:, :, None] == ids.roll(late, 1)[:, None])

    assert (
        result(with_inputs(Attention(pattern), told=told), SegmentIndependent(**{form: "told"})).outcome
        == outcome
    )


def positioned(counts):
    def forward(x, attention_mask):
        at = attention_mask.cumsum(1) if counts else torch.arange(x.shape[1])[None]
        h = x + at[..., None].sin()
        return F.scaled_dot_product_attention(h, h, h, attention_mask[:, None].bool())

    return with_inputs(forward, attention_mask=torch.tensor([[1, 1, 1], [1, 1, 0]]))


def test_the_side_of_the_padding_is_part_of_the_law():
    usual = result(positioned(counts=False), "padding-invariant")
    assert usual.evidence == "proved" and "padded on the right" in str(usual).splitlines()[0]
    assert result(positioned(counts=False), PaddingInvariant("any")).outcome == "falsified"
    assert result(positioned(counts=True), PaddingInvariant("left")).evidence == "proved"
    assert result(positioned(counts=True), PaddingInvariant("any")).outcome == "passed"


def test_float16_masks_with_its_lowest_number_under_a_printed_assumption():
    found = result(Attention(lambda q, k: k <= q, fill=None).half(), "causal")
    assert found.evidence == "proved" and "65,504" in str(found)


def test_a_mask_that_is_outweighed_is_named_with_its_cure():
    found = result(Attention(lambda q, k: k <= q, fill=-1e4), "causal")
    assert found.outcome == "falsified"
    assert (
        "mask of -10000" in found.message and "Here they reach" in found.message and "-inf" in found.message
    )


class Strided(nn.Conv1d):
    def __init__(self, padding):
        super().__init__(1, 2, 8, stride=4)
        self.pads = padding

    def forward(self, x):
        return super().forward(F.pad(x, self.pads(x.shape[-1])))


@pytest.mark.parametrize(
    ("padding", "evidence"),
    [
        (lambda n: (4, -n % 4), "proved"),
        (lambda n: (3, 1 + -n % 4), "counterexample"),
        (lambda n: (7, 0), "proved"),
    ],
)
def test_a_codec_may_fill_its_last_frame(padding, evidence):
    subject = Subject(partial(Strided, padding), example=torch.randn(2, 1, 16), axes={"0": "batch _ time"})
    assert result(subject, "causal").evidence == evidence


def test_options_are_given_on_the_command_line(cli, tmp_path):
    source = "import torch\nmodel = lambda x: torch.nn.functional.avg_pool1d(x.mT, 3, 1, 1).mT\n"
    source += "near = lambda q, k: (q - k).abs() < 2\n"
    (tmp_path / "m.py").write_text(source)
    for law, status in {
        "causal": 1,
        "causal,lookahead=1,modes=eval": 0,
        "reads=m.py:near,exactly=true": 0,
    }.items():
        assert cli("check", "m.py:model", "--features", 2, "--effort", 0.1, "--law", law).status == status
    drawn = cli("depends", "m.py:model", "--features", 2, "--length", 4, "--law", "causal", "--out", "a.png")
    assert "causal bars 3 of them, and allows 3 that are never read" in drawn.text


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Reads(lambda q, k: k <= q and k > 0), "write & | ~"),
        (lambda: Reads(lambda q, k: q - k), "true or false"),
        (lambda: Reads(lambda q, k: k >= 0), "allows every pair"),
        (lambda: Reads(lambda q, k, absent: k <= q), "absent"),
        (lambda: Independent(of=["nothing"]), "nothing"),
    ],
)
def test_a_law_that_makes_no_sense_names_the_cause(make, cause):
    found = result(Readout(False), make())
    assert found.outcome == "error" and cause in found.message
