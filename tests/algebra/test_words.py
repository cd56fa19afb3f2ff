"""Scans, samplers and searches over words, each against a plain reference."""

import itertools
from collections import Counter
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sympy.combinatorics.named_groups import AlternatingGroup, DihedralGroup, SymmetricGroup

from compnets import CompnetsError
from compnets.algebra import Group
from compnets.algebra.scan import AutomatonScan, GroupScan
from compnets.algebra.word_search import run_automaton, search_automaton, search_black_box, wrong_product
from compnets.tasks.patterns import parse_patterns
from compnets.tasks.split import make_split

S3XS3 = Group("S3xS3")
GROUPS = [
    S3XS3,
    Group("S5"),
    Group("S4", "group"),
    Group("S3xS5"),
    Group("S6"),
    Group("Z300", "group"),
    Group("Z2xZ3xZ2"),
    Group("Z7"),
]
seeds = st.integers(0, 2**32)


def every_word(vocab, length):
    return np.array(list(itertools.product(range(vocab), repeat=length)))


def plain_run(table, start, word):
    return reduce(lambda state, token: table[state][token], word, start)


@pytest.mark.parametrize("group", GROUPS, ids=repr)
@given(
    seed=seeds, length=st.integers(1, 700), cut=st.integers(0, 700), wrong_edges=st.sampled_from([0, 1, 50])
)
def test_scans_agree_with_a_plain_loop(group, seed, length, cut, wrong_edges):
    rng, vocab = np.random.default_rng(seed), len(group.letters)
    words = rng.integers(vocab, size=(3, length)).astype(np.uint8 if vocab <= 256 else np.uint16)
    start, table = rng.integers(len(group), size=3), group._edges.copy()
    table.flat[rng.integers(table.size, size=wrong_edges)] = rng.integers(len(group), size=wrong_edges)
    for scan, edges in ((GroupScan(group), group._edges), (AutomatonScan(table), table)):
        state = scan.advance(scan.advance(start, words[:, :cut]), words[:, cut:])
        assert state.tolist() == [
            plain_run(edges, first, word) for first, word in zip(start, words, strict=True)
        ]


def test_the_split_has_the_known_sizes():
    split = make_split(S3XS3, [])
    assert [round(split.count(8, training=side)) for side in (True, False)] == [28_642, 13_088]


@pytest.mark.parametrize(
    "forbid", [["0,2", "2,0"], ["0,0,1", "0,1"], ["same-multiset:0,1,1"], ["inverse-cancellation:1"]]
)
def test_both_sides_are_uniform_over_exactly_the_right_words(forbid):
    split, rng = make_split(S3XS3, forbid), np.random.default_rng(0)

    def found(word):
        text = "".join(map(str, word))
        return [any("".join(map(str, each)) in text for each in pattern.words) for pattern in split.patterns]

    words = [tuple(word) for word in every_word(4, 5).tolist()]
    for drawn, allowed in (
        (split.training_words(40_000, 5, rng), [word for word in words if not any(found(word))]),
        (next(split.test_words(40_000, 5, rng)), [word for word in words if all(found(word))]),
    ):
        counts = Counter(map(tuple, drawn.tolist()))
        assert set(counts) == set(allowed)
        assert stats.chisquare(list(counts.values())).pvalue > 1e-3


@pytest.mark.parametrize(
    ("group", "length"),
    [(S3XS3, 70_001), (Group("S4", "group"), 300), (Group("S5", "group"), 300)],
    ids=["common", "rejected", "rare"],
)
def test_long_test_words_contain_every_pattern(group, length):
    split = make_split(group, [])
    words = np.concatenate(list(split.test_words(40, length, np.random.default_rng(0))), axis=1)
    assert words.shape == (40, length) and len(np.unique(words, axis=0)) == 40
    assert all(pattern.occurs_in(words).all() for pattern in split.patterns)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("reversed:0,1,2", [[(0, 1, 2)], [(2, 1, 0)]]),
        ("commutator:0,1", [[(0, 1, 0, 1, 1)]]),
        ("inverse-cancellation:0,1", [[(0, 1, 1, 1, 0)]]),
        ("reduced-word:0,2", [[(0, 2), (2, 0)]]),
        ("same-multiset:0,0,1", [[(0, 0, 1), (0, 1, 0), (1, 0, 0)]]),
    ],
)
def test_templates(spec, words):
    assert [list(pattern.words) for pattern in parse_patterns(S3XS3, [spec])] == words


@pytest.mark.parametrize(
    ("group", "forbid", "cause"),
    [
        ("S5", ["0,1", "1,0"], "only 2 words"),
        ("S3xS3", ["3"], "never see token 3"),
        ("S3xS3", ["0,9"], "tokens of S3xS3 are 0 to 3"),
        ("S3xS3", ["a,b"], "is not a pattern"),
        ("S3xS3", ["mirror:0,1"], "unknown template"),
        ("S3xZ2", ["0,2", "2,0", "1,2", "2,1"], "only 7 of the 12 labels"),
        ("Z5", [], "--alphabet group"),
    ],
)
def test_a_bad_split_is_refused_with_its_reason(group, forbid, cause):
    with pytest.raises(CompnetsError, match=cause):
        make_split(Group(group), forbid)


def test_chance_is_not_always_one_over_the_order():
    split = make_split(S3XS3, [])
    words = every_word(4, 6)
    tests = words[np.all([pattern.occurs_in(words) for pattern in split.patterns], axis=0)]
    assert split.chance(6) == pytest.approx(np.bincount(S3XS3._product(tests)).max() / len(tests))
    assert split.chance(2**20) == pytest.approx(1 / 36)
    swaps = make_split(Group("S3xS3", [6, 12, 1, 2]), [])
    assert [swaps.chance(200), swaps.chance(2**20)] == pytest.approx([1 / 18] * 2)


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("S4", SymmetricGroup(4)),
        ("A4", AlternatingGroup(4)),
        ("A5", AlternatingGroup(5)),
        ("D6", DihedralGroup(6)),
    ],
)
def test_letter_counts_tell_the_product_up_to_the_derived_subgroup(name, oracle):
    group = Group(name)
    classes, words = group._abelian_classes, every_word(2, 8)
    assert set(Counter(classes.tolist()).values()) == {oracle.derived_subgroup().order()}
    assert np.array_equal(classes[group._product(words)], classes[group._product(np.sort(words))])


@given(seeds)
def test_one_wrong_edge_gives_a_shortest_counterexample(seed):
    rng, table = np.random.default_rng(seed), S3XS3._edges.copy()
    edge = rng.integers(table.size)
    table.flat[edge] = (table.flat[edge] + rng.integers(1, 36)) % 36
    test = wrong_product(S3XS3, lambda words: run_automaton(table, 0, words))
    shortest = next(n for n in range(1, 9) if test(every_word(4, n)).any())
    for found in (search_automaton(S3XS3, table, test), search_black_box(4, test, range(1, 99), rng, 4096)):
        assert not found.certified and len(found.word) == shortest and test(np.array([found.word]))[0]


def test_a_black_box_is_shrunk_and_never_certified():
    rng = np.random.default_rng(0)
    late = search_black_box(4, lambda words: (words == 3).sum(1) >= 20, range(1, 300), rng, 4096)
    assert (late.method, late.word) == ("random", (3,) * 20)
    sound = search_black_box(4, wrong_product(S3XS3, S3XS3._product), range(1, 300), rng, 4096)
    assert (sound.word, sound.certified, sound.exhaustive_up_to) == (None, False, 6)
