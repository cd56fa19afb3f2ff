"""Intervals, against SciPy's own tests."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from compnets.protocols import clopper_pearson, paired_interval

pytestmark = [pytest.mark.statistics, pytest.mark.tracker]


@given(st.integers(1, 2000).flatmap(lambda n: st.tuples(st.integers(0, n), st.just(n))))
def test_clopper_pearson_inverts_the_binomial_test(counts):
    assert clopper_pearson(*counts)[1:] == pytest.approx(stats.binomtest(*counts).proportion_ci(), abs=1e-9)


def test_the_papers_bounds():
    assert clopper_pearson(250, 250).low == pytest.approx(0.98535, abs=5e-6)
    assert clopper_pearson(5, 5).low == pytest.approx(0.478, abs=5e-4)


samples = (st.integers(0, 2**32), st.integers(2, 12), st.integers(1, 20))


def is_students(interval, seed, seeds, comparisons):
    first, second = np.random.default_rng(seed).normal(size=(2, seeds))
    expected = stats.ttest_rel(first, second).confidence_interval(1 - 0.05 / comparisons)
    assert interval(first, second, comparisons=comparisons)[1:] == pytest.approx(expected)


@given(*samples)
def test_the_paired_interval_is_students(seed, seeds, comparisons):
    is_students(paired_interval, seed, seeds, comparisons)


def test_one_that_forgets_the_other_comparisons_is_not(refuted):
    refuted(is_students, st.just(lambda first, second, comparisons: paired_interval(first, second)), *samples)


def test_one_seed_sets_no_limits():
    assert paired_interval([0.9], [0.1])[1:] == (-math.inf, math.inf)
