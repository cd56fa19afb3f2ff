"""What a graph means, worked out element by element at real sizes, with no solver and no simplification.

An element's *recipe* is the tree of functions and input values that the graph says it is made from. A graph
is sound if elements with one recipe have one value, within a call and across calls of any sizes.
"""

import math
from collections import Counter
from itertools import product

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from compnets.engine.proof.trusted.holdings import Precedents
from compnets.engine.proof.trusted.symbolic import terms
from compnets.engine.proof.trusted.symbolic.graph import Alternative, Choice, Mix, Source, known
from compnets.engine.proof.trusted.symbolic.regions import Forward, explore


class Unsound(AssertionError):
    pass


class Unknowable(Exception):
    """It rests on a sort's order or on a rounding, of which the graph says nothing."""


def value_of(term, sizes, functions, indices=None):
    if type(term) is not terms.Term:
        return term
    indices = indices or {}

    def inner(part, more=None):
        return value_of(part, sizes, functions, indices | (more or {}))

    args = term.args
    match term.op:
        case "size":
            return sizes[term.label]
        case "index":
            return indices[term]
        case "sum":
            return sum(n * math.prod(map(inner, each)) for each, n in terms.polynomial(term).items())
        case "floor":
            return inner(args[0]) // inner(args[1])
        case "if":
            return inner(args[1] if inner(args[0]) else args[2])
        case "nonpositive":
            return inner(args[0]) <= 0
        case "zero":
            return inner(args[0]) == 0
        case "not":
            return not inner(args[0])
        case "and":
            return all(map(inner, args))
        case "exists":
            return any(inner(args[1], {args[0]: n}) for n in range(inner(args[0].args[0])))
        case "total":
            return sum(inner(args[1], {args[0]: n}) for n in range(inner(args[2])))
    if term.label not in functions:
        raise Unknowable
    table, at = functions[term.label], tuple(map(inner, args))
    is_inside = all(0 <= i < n for i, n in zip(at, table.shape, strict=True))
    return table[at].item() if is_inside else 0


class Call:
    """`function` traced with an unknown for each size above 1, and then evaluated at the inputs' own."""

    def __init__(self, function, inputs, hidden=None):
        """`hidden` gives an input flags, and the constant that a mask has put there."""
        self.sizes, self.functions, self._inputs, self._recipes = {}, {}, inputs, {}
        nodes = {str(n): self._node(str(n), x, (hidden or {}).get(n)) for n, x in enumerate(inputs)}
        facts = [terms.equal(terms.size(name), size) for name, size in self.sizes.items()]

        def call(values):
            leaves = tree_leaves(function(*values.values()))
            return dict(enumerate(each for each in leaves if isinstance(each, torch.Tensor)))

        forward = Forward(lambda traced: traced(call, {}), nn.Module(), [], torch.device("cpu"))
        self.regions = explore(forward, nodes, Precedents(), facts)
        self.region = self.regions[0]

    def _node(self, name, x, hidden):
        self.sizes |= {f"of {n}": n for n in x.shape if n > 1}
        shape = [terms.size(f"of {n}") if n > 1 else n for n in x.shape]
        if not x.is_floating_point():
            self.functions[name] = x
            kind = terms.holds if x.dtype == torch.bool else terms.apply
            return known(shape, x.dtype, lambda at: kind(name, *at))
        source = Source("input", name, shape, x.dtype)
        if hidden is None:
            return source
        self.functions[name], number = hidden

        def cases(at):
            flag = terms.holds(name, *at)
            return [Alternative(flag, None, number), Alternative(terms.negate(flag), source, at)]

        return Choice(shape, x.dtype, cases)

    def number(self, term):
        return value_of(term, self.sizes, self.functions)

    def numbers(self, values):
        return tuple(map(self.number, values))

    def recipe(self, node, at):
        """A number, if the graph says that the element is that number."""
        if (node, at) not in self._recipes:
            if not all(0 <= i < n for i, n in zip(at, self.numbers(node.shape), strict=True)):
                raise Unsound(f"it reads {at}, outside a tensor of {self.numbers(node.shape)}")
            self._recipes[node, at] = self._recipe(node, at)
        return self._recipes[node, at]

    def _recipe(self, node, at):
        # The rules are asked at an unknown index, as in a proof, and their formulas are then evaluated.
        anywhere = node.anywhere()
        indices = {index: i for index, i in zip(anywhere, at, strict=True) if type(index) is terms.Term}

        def number(term, more=None):
            return value_of(term, self.sizes, self.functions, indices | (more or {}))

        def parts(reads, numbers, more=None):
            recipes = [self.recipe(x, tuple(number(i, more) for i in own)) for x, own in reads]
            return repr((recipes, [number(each, more) for each in numbers]))

        if isinstance(node, Choice):
            cases = [case for case in node.cases(anywhere) if number(case.when)]
            if len(cases) != 1:
                raise Unsound(f"{len(cases)} cases hold at {at}")
            ((_, inner, own),) = cases
            return self.recipe(inner, tuple(map(number, own))) if inner else number(own)
        if not isinstance(node, Mix):
            if node.kind == "memory":
                raise Unknowable
            return self._inputs[int(node.name)][at].item() if node.kind == "input" else f"{node.name} {at}"
        summands = Counter()
        if node.summand:
            places = tuple(terms.index(f"j{n + 1}", size) for n, size in enumerate(node.over))
            summand = node.summand(anywhere, places)
            for own in product(*map(range, self.numbers(node.over))):
                more = {j: n for j, n in zip(places, own, strict=True) if type(j) is terms.Term}
                if number(summand.counts, more):
                    summands[parts(summand.reads, summand.numbers, more)] += 1
        whole = (
            repr(node.function),
            parts(node.reads(anywhere), node.numbers(anywhere)),
            *sorted(summands.items()),
        )
        return f"mix {hash(whole)}"


def audit(function, calls, rng, most=24):
    """Hold the graph against the real kernel on each of `calls`, which are inputs and what is hidden in them.

    Returns how many values it predicted: from a known number, or from another element with the same recipe.
    """
    seen, predicted, seed = {}, 0, rng.random()
    for inputs, hidden in calls:
        given = [x.masked_fill(*hidden[n]) if n in hidden else x.clone() for n, x in enumerate(inputs)]
        torch.manual_seed(0)
        try:
            real = [each for each in tree_leaves(function(*given)) if isinstance(each, torch.Tensor)]
        except (RuntimeError, IndexError, ValueError):
            continue  # no law speaks of such a call
        call = Call(function, inputs, hidden)
        if (
            len(call.regions) > 1
            or call.region.path.stop
            or not (call.region.outputs or call.region.is_deliberate)
        ):
            return predicted
        if call.region.refusal:
            raise Unsound(f"the rule refuses what torch takes: {call.region.refusal}")
        for y, node in zip(real, call.region.outputs.values(), strict=True):
            if (tuple(y.shape), y.dtype) != (call.numbers(node.shape), node.dtype):
                raise Unsound(f"it gives {call.numbers(node.shape)} {node.dtype} for {y.shape} {y.dtype}")
            places = list(product(*map(range, y.shape)))
            for at in type(rng)(seed).sample(places, min(most, len(places))):
                try:
                    recipe, value = call.recipe(node, at), y[at].item()
                except Unknowable:
                    continue
                predicted += recipe in seen or not isinstance(recipe, str)
                expected = seen.setdefault(recipe, value) if isinstance(recipe, str) else recipe
                if not _alike(value, expected):
                    raise Unsound(f"at {at} it is {value}, and the graph says {expected}")
    return predicted


def _alike(one, other):
    """A proof assumes that no NaN arises, and says nothing of rounding."""
    return (
        one == other
        or one != one
        or other != other
        or abs(one - other) <= 1e-4 * (1 + min(abs(one), abs(other)))
    )
