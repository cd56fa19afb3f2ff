"""The dense stand-in for flex_attention against torch's own kernel, and the verdicts that it leads to."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import BlockMask, and_masks, create_block_mask, flex_attention

import compnets
from compnets import Subject, features
from compnets.engine.sandbox.eager import RAN_DENSELY, RAN_EAGERLY, plain_operators
from compnets.engine.sandbox.flex.attention import Flex
from compnets.engine.sandbox.flex.pairs import evaluate

BLOCK = 4
SIZES = (2, 4, 9, 9)
GENERATOR = torch.Generator().manual_seed(0)
DOCS = torch.tensor([[0] * 5 + [1] * 4, [0] * 2 + [1] * 7])
PLACES = torch.randint(3, (9, 2), generator=GENERATOR)
BIAS = torch.randn(SIZES, generator=GENERATOR)
SMALL = torch.arange(9, dtype=torch.uint8) * 30


def causal(b, h, q, k):
    return k <= q


def in_place(b, h, q, k):
    allowed = k <= q
    allowed &= q - k < 3
    return allowed


# Each with whether it is plain arithmetic on single entries.
MASKS = {
    "causal": (causal, True),
    "none": (torch_flex.noop_mask, True),
    "empty rows": (lambda b, h, q, k: k < q - 2, True),
    "documents": (and_masks(causal, lambda b, h, q, k: DOCS[b][q] == DOCS[b, k]), True),
    "by head": (lambda b, h, q, k: torch.min(q - k, k - q) >= -h, True),
    "in place": (in_place, True),
    "types": (lambda b, h, q, k: SMALL[q] + torch.tensor(100) > SMALL[k], True),
    "a sum": (lambda b, h, q, k: (PLACES[q] - PLACES[k]).abs().sum() <= 1, False),
    "a largest": (lambda b, h, q, k: (PLACES[q] - PLACES[k]).max() <= 0, False),
    "a stack": (lambda b, h, q, k: torch.stack([q, k]).amin() > 1, False),
    "a column": (lambda b, h, q, k: DOCS[:, q][0] == DOCS[:, k][1], False),
}
SCORES = {
    "none": None,
    "capped": lambda score, b, h, q, k: torch.tanh(score) + (k - q) * 2.0**-h,
    "biased": lambda score, b, h, q, k: score + BIAS[b][0][q][k],
    "masking": lambda score, b, h, q, k: torch.where(q > k, score, -torch.inf),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_mod_gives_what_vmap_gives(name):
    mask_mod, is_plain = MASKS[name]
    found = evaluate(mask_mod, SIZES, "cpu")
    assert torch.equal(found.values.expand(SIZES), torch_flex.create_mask(mask_mod, *SIZES, "cpu"))
    assert (found.steps is not None) == is_plain


def own_kernel(query, key, value, score_mod, mask):
    """torch's eager kernel, below the function that refuses gradients on the CPU."""
    from torch._higher_order_ops.flex_attention import math_attention

    score_mod = score_mod or (lambda score, *_: score)
    output, lse, _ = math_attention(query, key, value, score_mod, mask.as_tuple(), 0.5, {})
    return output, lse * torch.log(torch.tensor(2.0, dtype=lse.dtype))


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("mask", ["causal", "empty rows", "documents", "by head", "a sum"])
def test_values_and_gradients_are_those_of_torchs_kernel(mask, score):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, 9, 4, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    arguments = (MASKS[mask][0], *SIZES, "cpu", BLOCK)
    expected, lse = own_kernel(*inputs, SCORES[score], create_block_mask(*arguments))
    gradients = torch.autograd.grad(expected.square().sum(), inputs)
    for made_before in (create_block_mask(*arguments), None):
        with plain_operators(Flex()):
            given = (SCORES[score], made_before or create_block_mask(*arguments), 0.5, True)
            found, own_lse = flex_attention(*inputs, *given), flex_attention(*inputs, *given, True)[1]
        torch.testing.assert_close((found, own_lse), (expected, lse))
        torch.testing.assert_close(torch.autograd.grad(found.square().sum(), inputs), gradients)


def test_it_agrees_with_the_public_function_and_gives_it_back():
    query, key, value = torch.randn(3, 2, 4, 9, 4, generator=GENERATOR)
    with plain_operators(Flex()):
        mask = create_block_mask(MASKS["documents"][0], *SIZES, "cpu", BLOCK)
        found = flex_attention(query, key, value, SCORES["capped"], mask)
        kept = torch.compile(lambda x: x + 1, backend=lambda graph, _: lambda x: (x + 2,))
        assert kept(torch.tensor(0)) == 1
    assert kept(torch.tensor(0)) == 2
    with warnings.catch_warnings(action="ignore"):
        torch.testing.assert_close(found, flex_attention(query, key, value, SCORES["capped"], mask))
    real = create_block_mask(MASKS["documents"][0], *SIZES, "cpu", BLOCK)
    assert type(real) is BlockMask
    torch.testing.assert_close(mask.as_tuple()[2:10], real.as_tuple()[2:10])


def walked(query, key, value, mask, contiguous):
    """The fused kernel's loops, written out."""
    output = torch.zeros_like(query)
    for b, h, q in torch.cartesian_prod(*map(torch.arange, query.shape[:3])):
        row, keys = (b % len(mask.kv_indices), h % mask.kv_indices.shape[1], q // BLOCK), []
        lists = (
            (mask.kv_num_blocks, mask.kv_indices, False),
            (mask.full_kv_num_blocks, mask.full_kv_indices, True),
        )
        for counts, indices, is_full in lists:
            for place in range(counts[row]):
                block = indices[row][0] + place if contiguous else indices[row][place]
                inside = torch.arange(block * BLOCK, (block + 1) * BLOCK)
                keys += [k for k in inside[inside < key.shape[2]] if is_full or mask.mask_mod(b, h, q, k)]
        keys = torch.tensor(keys, dtype=torch.long)
        output[b, h, q] = (key[b, h, keys] @ query[b, h, q] / 2).softmax(0) @ value[b, h, keys]
    return output


@pytest.mark.parametrize("contiguous", [False, True])
@pytest.mark.parametrize("lists", ["by hand", "for one row and head"])
def test_the_fused_form_walks_the_lists(lists, contiguous):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 2, 9, 4)
    mask_mod = torch_flex.or_masks(MASKS["documents"][0], MASKS["by head"][0])
    by_hand = [torch.randint(3, shape).int() for shape in [(2, 1, 3), (2, 1, 3, 3)] * 2]

    def made():
        if lists == "by hand":
            return BlockMask.from_kv_blocks(*by_hand, BLOCK, mask_mod, (9, 9))
        return create_block_mask(mask_mod, None, None, 9, 9, "cpu", BLOCK)

    with plain_operators(flex := Flex()):
        options = {"BLOCKS_ARE_CONTIGUOUS": contiguous}
        fused = flex_attention(*inputs, block_mask=made(), kernel_options=options)
        with flex.using("eager"):
            eager = flex_attention(*inputs, block_mask=made())
    torch.testing.assert_close(fused, walked(*inputs, made(), contiguous))
    assert flex.kernels_may_differ and not torch.allclose(fused, eager)


class Attention(nn.Module):
    def __init__(self, make=None, score_mod=None, attend=flex_attention):
        super().__init__()
        self.qkv, self.make, self.score_mod, self.attend = nn.Linear(4, 12), make, score_mod, attend

    def forward(self, x, docs=None, block_mask=None):
        query, key, value = self.qkv(x).unflatten(-1, (3, 2, 2)).permute(2, 0, 3, 1, 4)
        mask = block_mask or self.make(x.shape[0], x.shape[1], docs)
        return self.attend(query, key, value, self.score_mod, mask).transpose(1, 2).flatten(2)


def plain(mask_mod):
    return lambda rows, length, docs: create_block_mask(mask_mod, None, None, length, length, "cpu")


def by_documents(rows, length, docs):
    mask_mod = and_masks(causal, lambda b, h, q, k: docs[b][q] == docs[b, k])
    return create_block_mask(mask_mod, rows, None, length, length, "cpu", BLOCK)


def by_hand(mask_mod, full=0, partial=1):
    """The blocks before the diagonal are full, with so many more. The diagonal one is partial, if listed."""

    def make(rows, length, docs):
        blocks = torch.arange(count := -(-length // BLOCK), dtype=torch.int32)[None, None]
        lists = torch.full_like(blocks, partial), blocks[..., None].repeat(1, 1, 1, count)
        lists += blocks + full, blocks[:, :, None].repeat(1, 1, count, 1)
        return BlockMask.from_kv_blocks(*lists, BLOCK, mask_mod, (length, length))

    return make


def checked(model, law, example=None, longest=12, modes="eval"):
    limits = {"time": longest} if longest else {}
    axes = None if example else {"x": "batch time _"}
    subject = Subject(model, example=example or torch.randn(2, 9, 4), axes=axes, limits=limits)
    law = f"{law},modes={modes}"
    (result,) = compnets.check(subject, [law], effort=0.02).results
    if result.counterexample:
        assert compnets.replay(result.counterexample.file, subject).outcome == "falsified"
    return result


def packed():
    return {"x": torch.randn(2, 9, 4), "docs": DOCS.clone()}


@pytest.mark.parametrize("score", ["none", "capped"])
def test_a_mask_made_in_the_forward_is_proved(score):
    model = Attention(plain(causal), SCORES[score], torch.compile(flex_attention))
    result = checked(torch.compile(model), "causal", modes="eval+train")
    assert result.evidence == "proved", result
    assert {RAN_DENSELY, RAN_EAGERLY} <= set(result.not_checked)


def test_a_leak_past_every_search_is_found():
    model = Attention(plain(lambda b, h, q, k: (k <= q) | (k - q == 600)))
    assert checked(model, "causal", longest=None).counterexample.length == 601


def test_a_score_mod_may_read_the_future():
    def attend(x):
        heads, first = x[:, None], x[..., 0]
        mask = plain(causal)(0, x.shape[1], None)
        return flex_attention(heads, heads, heads, lambda s, b, h, q, k: s * first[b, -1], mask)[:, 0]

    assert checked(attend, "causal").outcome == "falsified"


@pytest.mark.parametrize("law", ["causal", "segment-independent", "batch-independent"])
def test_a_mask_of_documents_is_proved(law):
    assert checked(Attention(by_documents), law, packed()).evidence == "proved"


@pytest.mark.parametrize("law", ["batch-independent", "block-masks"])
def test_every_row_gets_the_first_rows_blocks(law):
    model = Attention(lambda rows, length, docs: by_documents(None, length, docs))
    assert checked(model, law, packed()).outcome == "falsified"


class Decoding(nn.Module):
    """One query against a cache of which each row uses its own length, in blocks of the usual size."""

    def __init__(self, faulty):
        super().__init__()
        self.faulty, self.memory = faulty, nn.Linear(4, 8)

    def forward(self, token, cache, lengths):
        key, value = self.memory(cache)[:, None].chunk(2, -1)
        rows = None if self.faulty else token.shape[0]
        mask = create_block_mask(lambda b, h, q, k: k < lengths[b], rows, None, 1, cache.shape[1], "cpu")
        return flex_attention(token[:, None, None], key, value, block_mask=mask)[:, 0, 0]


@pytest.mark.parametrize("law", ["batch-independent", "block-masks"])
def test_a_short_first_row_cuts_off_the_others(law):
    example = {"token": torch.randn(2, 4), "cache": torch.randn(2, 12, 4), "lengths": torch.tensor([12, 7])}
    faulty, sound = (checked(Decoding(each), law, example, longest=None) for each in (True, False))
    assert (faulty.outcome, sound.outcome) == ("falsified", "passed")
    assert faulty.counterexample.length > 128


@pytest.mark.parametrize(
    ("make", "kernel", "agrees"),
    [
        (by_hand(causal), None, True),
        (by_hand(causal, full=1, partial=0), "when compiled", False),
        (by_hand(torch_flex.noop_mask, partial=0), "when not compiled", False),
        (by_hand(causal, partial=0), None, False),
    ],
)
def test_lists_made_by_hand_are_judged_under_both_kernels(make, kernel, agrees):
    result = checked(Attention(make), "causal")
    assert result.outcome == ("falsified" if kernel else "passed"), result
    assert not kernel or any(kernel in note for note in result.notes)
    assert checked(Attention(make), "block-masks").outcome == ("passed" if agrees else "falsified")


@pytest.mark.parametrize("change", ["a tensor", "a number", "the function"])
def test_a_mask_mod_that_changes_after_its_lists_were_made(change):
    def make(rows, length, docs):
        ahead = {"a tensor": torch.full((rows,), 99), "a number": 99}
        own = (lambda b: ahead[change][b]) if change == "a tensor" else lambda b: ahead["a number"]
        mask = create_block_mask(lambda b, h, q, k: k <= q + own(b), rows, None, length, length, "cpu", BLOCK)
        if change == "the function":
            mask.mask_mod = causal
        else:
            ahead["a tensor"].zero_()
            ahead["a number"] = 0
        return mask

    assert checked(Attention(make), "causal").outcome == "falsified"
    if change == "a tensor":  # no block is full in so short an input
        assert checked(Attention(make), "causal", longest=BLOCK - 1).evidence != "proved"


def test_a_mask_made_with_the_model():
    mask = plain(causal)(2, 9, None)
    subject = Subject(Attention(lambda *_: mask), example=torch.randn(2, 9, 4), axes={"x": "batch time _"})
    (result,) = compnets.check(subject, "causal", effort=0.05).results
    assert result.evidence == "bounded", result


def test_a_mask_in_the_example_follows_the_sizes():
    def result(mask_mod):
        example = {"x": torch.randn(2, 9, 4), "block_mask": plain(mask_mod)(2, 9, None)}
        return checked(Attention(), "causal", example, longest=40)

    assert result(causal).evidence == "proved"
    assert result(lambda b, h, q, k: (k <= q) | (k > 30)).counterexample.length == 32


def test_a_mask_in_the_example_follows_the_input_that_it_reads():
    example = packed()
    example["block_mask"] = by_documents(2, 9, example["docs"])
    assert checked(Attention(), "segment-independent", example).evidence == "proved"


def test_any_other_mask_in_the_example_keeps_its_sizes():
    example = packed() | {"block_mask": by_documents(2, 9, DOCS)}
    result = checked(Attention(), "segment-independent", example)
    assert result.evidence == "bounded" and result.searched["lengths"] == [9]
    assert any("block_mask cannot be made again" in each for each in result.not_checked)
    assert checked(Attention(), "batch-independent", example).outcome == "inconclusive"
    leaky = {"x": example["x"], "block_mask": by_hand(causal, full=1, partial=0)(2, 9, None)}
    assert checked(Attention(), "causal", leaky).outcome == "falsified"


def test_block_masks_is_a_default_law():
    subject = Subject(Attention(by_hand(causal, partial=0)), features(4, min_len=5, max_len=6))
    outcomes = {each.law: each.outcome for each in compnets.check(subject, effort=0.02).results}
    assert (outcomes["causal"], outcomes["block-masks"]) == ("passed", "falsified")


def test_cond():
    def branching(test):
        return lambda x: torch.cond(test(x), torch.sin, lambda x: x.cumsum(1), (x,))

    assert checked(branching(lambda x: x.shape[1] > 5), "causal").evidence == "proved"
    assert checked(branching(lambda x: x.sum() > 0), "causal").outcome == "falsified"


def test_llama_with_flex_attention():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, **sizes, attn_implementation="flex_attention")
    model = transformers.LlamaModel(config)
    example = {"input_ids": torch.randint(20, (1, 5)), "position_ids": torch.tensor([[0, 1, 2, 0, 1]])}
    assert checked(model, "causal", {"input_ids": example["input_ids"]}).evidence == "proved"
    results = [checked(model, "segment-independent", example | {"use_cache": each}) for each in (False, True)]
    assert [each.outcome for each in results] == ["passed", "falsified"]
