"""The five generated tasks against oracles of their own, and the readers of real data."""

import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage

from compnets import CompnetsError
from compnets._support.randomness import seeded
from compnets.tasks import SEQUENCE_TASKS, read_cifar10, read_hapt, read_listops
from compnets.tasks.listops import SYMBOLS


def evaluated(tokens):
    """By rewriting the innermost list, again and again."""
    operations = {"MAX": max, "MIN": min, "MED": lambda v: int(np.median(v)), "SM": lambda v: sum(v) % 10}
    text = " ".join(SYMBOLS[token] for token in tokens).strip()
    while "[" in text:
        text = re.sub(
            r"\[(\w+) ([\d ]+) \]", lambda m: str(operations[m[1]]([*map(int, m[2].split())])), text
        )
    return int(text)


@pytest.mark.parametrize("name", SEQUENCE_TASKS)
@pytest.mark.parametrize("length", [36, 200])
def test_a_task_fills_its_shape_and_its_classes(name, length):
    task = SEQUENCE_TASKS[name]
    with seeded(0):
        x, y = task(300, length)
    assert x.shape == (300, length) and x.max() < task.vocab and len(y.unique()) == task.classes
    assert ((x > 0).long().diff() <= 0).all() and len(x.unique(dim=0)) > 290
    if name == "listops":
        assert [evaluated(row) for row in x.tolist()] == y.tolist()
    if name == "pathfinder":
        side = int(length**0.5)
        images = x[:, : side * side].view(-1, side, side).numpy()
        assert [
            len(set(ndimage.label(image > 1)[0][image == 3])) == 1 for image in images
        ] == y.bool().tolist()


def test_real_listops_labels_are_what_our_operations_give(data):
    x, y = read_listops(data / "listops_test_d20s.tsv", max_len=30)
    assert len(x) > 5000 and [evaluated(row) for row in x.tolist()] == y.tolist()


def test_listops_in_either_layout():
    Path("a.tsv").write_text("5\t5\n7\t( ( ( [MAX 2 ) 7 ) ] )\n")
    Path("b.csv").write_text("Source,Target\r\n5,5\r\n[MAX 2 7 ],7\r\n", encoding="utf-8-sig")
    torch.testing.assert_close(read_listops("a.tsv"), read_listops("b.csv"))
    Path("c.tsv").write_text("7\t[MAX 2 7 ]\n1\t[MIN 1 2\n")
    with pytest.raises(CompnetsError, match="line 2: the square brackets"):
        read_listops("c.tsv")


def test_the_real_arrays(data):
    (x, _), (test, _) = read_hapt(data / "hapt_raw6.npz")
    assert (x.shape, len(test)) == ((7415, 128, 6), 2996)
    assert [part[0].shape for part in read_cifar10(data / "cifar10_gray_subset.npz")] == [
        (10000, 1024),
        (2000, 1024),
    ]


def test_cifar_in_its_binary_form_and_never_as_a_pickle():
    Path("cifar").mkdir()
    for name in ("data_batch_1.bin", "test_batch.bin"):
        Path("cifar", name).write_bytes(bytes([7] + [255] * 1024 + [0] * 2048))
    (x, y), _ = read_cifar10("cifar")
    assert (x.unique().tolist(), y.tolist()) == ([76], [7])
    Path("batch").write_bytes(pickle.dumps({}))
    with pytest.raises(CompnetsError, match="pickles are never opened"):
        read_cifar10("batch")


def test_a_level_sets_the_depth_or_the_length_of_the_paths():
    with seeded(0):
        expressions, values = SEQUENCE_TASKS["listops"](50, 18, level=3)
        images, joined = SEQUENCE_TASKS["pathfinder"](50, 49, level=5)
    depths = ((expressions > 10).long() - 2 * (expressions == 15)).cumsum(1).amax(1)
    assert (depths == 3).all() and [evaluated(row) for row in expressions.tolist()] == values.tolist()
    assert ((images > 1).sum(1) == 10).all()
    pieces = [set(ndimage.label(image > 1)[0][image == 3]) for image in images.view(-1, 7, 7).numpy()]
    assert [len(each) == 1 for each in pieces] == joined.bool().tolist()


@pytest.mark.parametrize(
    ("name", "length", "cause"), [("text", 36, "no levels"), ("listops", 8, "no example")]
)
def test_a_level_that_cannot_be_met_is_refused(name, length, cause):
    with pytest.raises(CompnetsError, match=cause):
        SEQUENCE_TASKS[name](1, length, level=5)
