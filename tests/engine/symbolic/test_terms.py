"""Formulas simplify as they are built. Each must still have the value that plain Python gives it."""

import operator
import random
from itertools import product

import pytest

from compnets.engine.proof.trusted.symbolic import solver, terms
from tests.engine.symbolic.oracle import value_of

N, M = terms.size("n"), terms.size("m")
I, J = terms.index("i", N), terms.index("k", N * M)  # noqa: E741
POINTS = [(n, m, i, j) for n, m in product((1, 2, 3, 5), (1, 2, 4)) for i in range(n) for j in range(n * m)]
COMPARISONS = [(terms.less, operator.lt), (terms.at_most, operator.le), (terms.equal, operator.eq)]


def number(rng, depth, known):
    """A formula, and the same as a function of the variables' values."""
    kind = rng.choice(["leaf"] if depth == 0 else ["+", "-", "*", "//", "%", "if", "min", "total", "leaf"])
    if kind == "leaf":
        leaf = rng.choice([*known, *known, rng.randint(-3, 4)])
        return leaf, lambda at: at.get(leaf, leaf)
    if kind == "total":
        variable = terms.fresh(N, *known)
        flag, test = truth(rng, depth - 1, [*known, variable])
        length = rng.choice([N, I + 1])
        count = (lambda at: at[N]) if length is N else (lambda at: at[I] + 1)
        formula = terms.total(variable, terms.as_number(flag), length)
        return formula, lambda at: sum(test(at | {variable: k}) for k in range(count(at)))
    (a, f), (b, g) = number(rng, depth - 1, known), number(rng, depth - 1, known)
    if kind in ("//", "%"):
        b, g = rng.choice(
            [
                (2, lambda at: 2),
                (-3, lambda at: -3),
                (N, lambda at: at[N]),
                (-M, lambda at: -at[M]),
                (2 * M + 1, lambda at: 2 * at[M] + 1),
            ]
        )
    if kind == "if":
        flag, test = truth(rng, depth - 1, known)
        return terms.choose(flag, a, b), lambda at: f(at) if test(at) else g(at)
    if kind == "min":
        return terms.smaller(a, b), lambda at: min(f(at), g(at))
    apply = {
        "+": operator.add,
        "-": operator.sub,
        "*": operator.mul,
        "//": operator.floordiv,
        "%": operator.mod,
    }[kind]
    return apply(a, b), lambda at: apply(f(at), g(at))


def truth(rng, depth, known):
    kind = rng.choice(["compare"] if depth == 0 else ["compare", "compare", "and", "or", "not", "exists"])
    if kind == "compare":
        (a, f), (b, g), (ask, plain) = (
            number(rng, depth, known),
            number(rng, 0, known),
            rng.choice(COMPARISONS),
        )
        return ask(a, b), lambda at: plain(f(at), g(at))
    if kind == "exists":
        variable = terms.fresh(M, *known)
        a, f = truth(rng, depth - 1, [*known, variable])
        return terms.exists(variable, a), lambda at: any(f(at | {variable: k}) for k in range(at[M]))
    (a, f), (b, g) = truth(rng, depth - 1, known), truth(rng, depth - 1, known)
    if kind == "not":
        return terms.negate(a), lambda at: not f(at)
    return (
        (terms.both(a, b), lambda at: f(at) and g(at))
        if kind == "and"
        else (terms.either(a, b), lambda at: f(at) or g(at))
    )


@pytest.mark.parametrize("seed", range(4))
def test_a_formula_has_pythons_value_and_the_solver_never_denies_a_true_one(seed):
    rng, denied = random.Random(seed), 0
    for _ in range(150):
        formula, plain = truth(rng, 3, [N, M, I, J])
        moved = terms.substitute(formula, {I: N - 1 - I}.get)
        values = []
        for n, m, i, j in rng.sample(POINTS, 30):
            values.append(bool(plain({N: n, M: m, I: i, J: j})))
            assert bool(value_of(formula, {"n": n, "m": m}, {}, {I: i, J: j})) == values[-1], formula
            assert bool(value_of(moved, {"n": n, "m": m}, {}, {I: n - 1 - i, J: j})) == values[-1], formula
        if solver.impossible(formula):
            assert not any(values), formula
            denied += 1
    assert denied > 10


def test_a_question_that_the_solver_gives_up_on_is_never_impossible(monkeypatch):
    cubes = terms.equal(N * N * N + M * M * M, terms.product([terms.size("k")] * 3))  # true of no sizes
    monkeypatch.setattr(solver, "EFFORT", 1000)
    assert not solver.impossible(cubes)
