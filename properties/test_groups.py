"""Finite groups, against SymPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sympy.combinatorics import Permutation, PermutationGroup
from sympy.combinatorics import named_groups as named
from sympy.combinatorics.group_constructs import DirectProduct

from compnets import CompnetsError
from compnets.algebra import Group
from compnets.strategies import groups, words

pytestmark = pytest.mark.tracker

Q8 = PermutationGroup(Permutation([[0, 1, 2, 3], [4, 5, 6, 7]]), Permutation([[0, 4, 2, 6], [1, 7, 3, 5]]))
ORACLES = {
    **{f"S{n}": named.SymmetricGroup(n) for n in range(2, 6)},
    **{f"A{n}": named.AlternatingGroup(n) for n in range(3, 7)},
    **{f"Z{n}": named.CyclicGroup(n) for n in (2, 7, 60)},
    **{f"D{n}": named.DihedralGroup(n) for n in (2, 3, 4, 9)},
    "Q8": Q8,
    "S3xS3": DirectProduct(named.SymmetricGroup(3), named.SymmetricGroup(3)),
    "A4_x_Z5": DirectProduct(named.AlternatingGroup(4), named.CyclicGroup(5)),
    "Q8 x D4": DirectProduct(Q8, named.DihedralGroup(4)),
}
GROUPS = {name: Group(name) for name in (*ORACLES, "S3xS5", "S5xS5", "S6")}

permutation_lists = st.integers(2, 5).flatmap(
    lambda n: st.lists(st.permutations(range(n)), min_size=1, max_size=3)
)


def order_of(group, element):
    power, order = element, 1
    while power != group.identity:
        power, order = int(group.multiply(power, element)), order + 1
    return order


@pytest.mark.parametrize("name", ORACLES)
def test_a_named_group_has_sympys_element_orders_and_centre(name):
    group, oracle = GROUPS[name], ORACLES[name]
    elements = np.arange(len(group))
    table = group.multiply(elements[:, None], elements)
    assert sorted(order_of(group, g) for g in elements) == sorted(p.order() for p in oracle.elements)
    assert (table == table.T).all(1).sum() == oracle.center().order()


@given(groups(max_order=14_400), st.integers(0, 2**32))
def test_the_axioms_hold(group, seed):
    a, b, c = np.random.default_rng(seed).integers(len(group), size=(3, 200))
    assert np.array_equal(group.multiply(group.multiply(a, b), c), group.multiply(a, group.multiply(b, c)))
    assert np.array_equal(group.multiply(group.identity, a), a)
    assert (group.multiply(a, group.inverse(a)) == group.identity).all()


two_words = groups().flatmap(lambda group: st.tuples(st.just(group), words(group), words(group)))


def is_a_homomorphism(product, case):
    group, first, second = case
    assert product(group, first + second) == group.multiply(product(group, first), product(group, second))


@given(two_words)
def test_the_product_of_a_joined_word_is_the_product_of_its_parts(case):
    is_a_homomorphism(lambda group, word: group.prefix_products([word])[0, -1], case)


def test_multiplying_in_the_opposite_order_fails_that(refuted):
    backwards = st.just(lambda group, word: group.prefix_products([word[::-1]])[0, -1])
    refuted(is_a_homomorphism, backwards, two_words)


@pytest.mark.parametrize("name", GROUPS)
def test_the_standard_letters_generate_the_group(name):
    assert len(Group(name, GROUPS[name].letters)) == len(GROUPS[name])


@given(permutation_lists.filter(lambda ps: any(p != sorted(p) for p in ps)), st.integers(0, 2**32))
def test_running_products_are_sympys_in_lexicographic_numbering(generators, seed):
    letters = [Permutation(list(p)) for p in dict.fromkeys(map(tuple, generators))]
    numbering = sorted(p.array_form for p in PermutationGroup(letters).elements)
    word = np.random.default_rng(seed).integers(len(letters), size=30)
    product, expected = Permutation(size=letters[0].size), []
    for token in word:
        product = letters[token] * product  # SymPy applies its left factor first
        expected.append(numbering.index(product.array_form))
    assert Group.from_permutations(generators).prefix_products([word])[0].tolist() == expected


@given(st.sampled_from(["S3", "Q8", "D4", "A4"]), st.integers(0, 2**32))
def test_a_renumbered_table_is_the_same_group(name, seed):
    group = GROUPS[name]
    new = np.random.default_rng(seed).permutation(len(group))
    old = np.argsort(new)
    renumbered = Group.from_table(new[group.multiply(old[:, None], old)].tolist())
    assert renumbered.identity == new[group.identity]
    assert [order_of(renumbered, g) for g in new] == [order_of(group, g) for g in range(len(group))]


def test_a_latin_square_that_does_not_associate_is_refused():
    loop = [[0, 1, 2, 3, 4], [1, 0, 3, 4, 2], [2, 4, 0, 1, 3], [3, 2, 4, 0, 1], [4, 3, 1, 2, 0]]
    with pytest.raises(CompnetsError, match="do not associate"):
        Group.from_table(loop)
