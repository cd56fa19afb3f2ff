"""What a role holds fixed must agree with the example, and is printed or pins the proof."""

import torch

import compnets
from compnets import Subject
from tests.engine.symbolic.late import LATE, WIDTH, ahead, attention, late, positions

X, REAL = torch.randn(2, 6, WIDTH), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
DOCUMENTS = torch.tensor([[0, 0, 1, 1, 2, 2], [0, 0, 0, 1, 1, 1]])


def checked(forward, law, **others):
    axes = {name: ["batch", "batch time"][value.ndim - 1] for name, value in others.items()}
    subject = Subject(forward, example={"x": X, **others}, axes={"x": "batch time _", **axes})
    return compnets.check(subject, [law]).results[0]


def test_a_second_mask_that_shows_other_positions_is_data():
    def forward(x, attention_mask, prompt_attention_mask):
        is_answer = (attention_mask - prompt_attention_mask).bool()
        return attention(x, x, x, (positions(x) <= positions(x)[:, None]) | is_answer[:, None])

    prompts = (torch.arange(6) < torch.tensor([[3], [2]])).long()
    assert (
        checked(forward, "causal", attention_mask=REAL, prompt_attention_mask=prompts).outcome == "falsified"
    )


def test_second_ids_that_show_other_segments_are_data():
    def forward(x, doc_ids, segment_ids):
        return attention(x, x, x, segment_ids[:, :, None] == segment_ids[:, None])

    law = compnets.SegmentIndependent("doc_ids")
    assert checked(forward, law, doc_ids=DOCUMENTS, segment_ids=DOCUMENTS // 2).outcome == "falsified"


def test_positions_are_varied_if_their_rows_differ_and_else_assumed():
    def forward(x, position_ids):
        return x + position_ids[:1, :, None].sin()

    alike = torch.arange(6).repeat(2, 1)
    assert (
        checked(forward, "batch-independent", position_ids=alike + torch.tensor([[0], [3]])).outcome
        == "falsified"
    )
    assumes = checked(forward, "batch-independent", position_ids=alike).proof.assumes
    assert "position_ids counts up by one from 0 in every row" in assumes


def test_a_prefix_has_a_length_of_its_own():
    def forward(x, lengths):
        return x / lengths.clamp(min=LATE)[:, None, None]

    assert checked(forward, "prefix-stable", lengths=torch.tensor([6, 4])).outcome == "falsified"


def test_a_fixed_mask_pins_its_axis():
    example = {"x": X, "attn_mask": torch.randn(6, 6, generator=torch.Generator().manual_seed(0)) > 0}
    axes = {"x": "batch time _", "attn_mask": "time time"}
    subject = Subject(lambda x, attn_mask: x + late(ahead(x)), example=example, axes=axes)
    assert compnets.check(subject, "causal", effort=0.1).results[0].evidence == "bounded"


def test_a_row_that_long_padding_masks_throughout_is_run():
    def forward(x, attention_mask):
        q, k = positions(x)[:, None], positions(x)
        keep = (k <= q) & (q - k < LATE) & attention_mask.bool()[:, None]
        for _ in range(2):
            x = (x @ x.mT).masked_fill(~keep, -torch.inf).softmax(-1) @ x
        return x

    result = checked(forward, "padding-invariant", attention_mask=REAL)
    assert result.outcome == "inconclusive"
    assert "NaN" in result.message
