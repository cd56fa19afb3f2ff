"""Laws that a user states, as a function that returns the two sides of an equation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from compnets._support.errors import CompnetsError, require_count, unknown
from compnets.engine.law import (
    MODES,
    Case,
    Clause,
    Equation,
    Inapplicable,
    Law,
    Model,
    Modes,
    Profile,
    Remarks,
    Scope,
    Tensors,
    Tolerance,
    checked_modes,
)
from compnets.engine.sandbox.calling import as_real
from compnets.engine.search.shapes import SMALL_BATCH
from compnets.subjects.axes import RETURN
from compnets.subjects.inputs import LENGTH_LIMIT
from compnets.subjects.leaves import read_call, tensors_in


class Example(Mapping[str, Tensor]):
    """One case of your own law: a mapping from the names of the subject's inputs to tensors.

    Attributes:
        x: The input in the form of the subject's example: one tensor, a tuple or a dictionary.
        other: A second input of that form and shape.
        others: Its tensors by name.
        cut: A position with `0 < cut < length`, if the length is above 1.
        batch: The size of the batch axis.
        length: The size of the law's axis.
        sizes: The size of each named axis.

    >>> import compnets, torch
    >>> @compnets.law("f(a, b) = f(b, a)")
    ... def symmetric(model, example):
    ...     return model(**example), model(a=example["b"], b=example["a"])
    >>> pair = {"a": torch.randn(3, 2), "b": torch.randn(3, 2)}
    >>> subject = compnets.Subject(lambda a, b: a - b, example=pair, axes={"a": "batch _", "b": "batch _"})
    >>> compnets.check(subject, [symmetric]).outcome
    'falsified'
    """

    def __init__(self, profile: Profile, case: Case, axis: str | None) -> None:
        form = profile.sandbox.caller.form
        self._leaves = {name: value.clone() for name, value in case.x.items()}
        self.others = {name: value.clone() for name, value in case.other.items()}
        self.x, self.other = form.example(self._leaves), form.example(self.others)
        self.cut = case.cut
        self.sizes = profile.signature.sizes(case.x)
        self.batch = self.sizes.get(profile.batch_axis or "", 1)
        self.length = self.sizes.get(axis or profile.main_axis or "", 1)

    def __getitem__(self, name: str) -> Tensor:
        return self._leaves[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)


class StatedModel:
    """The model as a user's law sees it. Each call starts from the same state, weights and seed."""

    def __init__(self, profile: Profile, model: Model, case: Case, *, is_inner: bool) -> None:
        self._sandbox, self._model, self._case, self._is_inner = profile.sandbox, model, case, is_inner

    @property
    def module(self) -> nn.Module:
        """The module itself at the weights under test, reset and seeded, for hooks and gradients."""
        if self._is_inner:
            raise Inapplicable("the law reaches past the model's outputs")
        self._model(self._case.x, lambda values: {})
        self._sandbox.clear_gradients()
        return self._sandbox.module

    def __call__(self, *args: Any, **changes: Any) -> Any:
        """With the case's inputs, but for those that are given: in the example's form, or by name."""
        via = args[1] if len(args) == 2 and callable(args[1]) else None  # it runs in the forward's place
        values = self._values(args[:1] if via else args, changes)
        if self._is_inner:
            return next(iter(self._model(values).values()))
        sandbox, returned = self._sandbox, []
        wants_gradients = torch.is_grad_enabled() and any(value.requires_grad for value in values.values())

        def run(copies: Tensors) -> Tensors:
            given = values if wants_gradients else copies
            with torch.set_grad_enabled(wants_gradients or torch.is_grad_enabled()):
                example = sandbox.caller.form.example(given)
                returned.append(via(example) if via else sandbox.caller.returned(sandbox.module, given))
            return tensors_in(returned[0], RETURN) if via else sandbox.caller.outputs(returned[0])

        outputs = self._model({name: value.detach() for name, value in values.items()}, run)
        if isinstance(returned[0], Tensor) and not wants_gradients:
            return next(iter(outputs.values()))
        return returned[0]

    def _values(self, args: tuple[Any, ...], changes: dict[str, Any]) -> Tensors:
        form, known = self._sandbox.caller.form, self._case.x
        is_whole = len(args) == 1 and isinstance(args[0], Mapping if not form.positional else tuple)
        names = form.positional or list(dict.fromkeys(name.partition(".")[0] for name in known))
        given: Tensors = {}
        for call in (args[0] if is_whole else args, changes):
            given |= read_call(call, names)[1] if tensors_in(call, "") else {}
        if strangers := [name for name in given if name not in known]:
            raise unknown("input", strangers[0], known)
        self._require_only_tensors_changed(args[0] if is_whole else args, changes, names, known | given)
        return known | given

    def _require_only_tensors_changed(
        self, call: Any, changes: dict[str, Any], names: Sequence[str], values: Tensors
    ) -> None:
        """Any other change would be dropped, and the law would compare a call with itself."""
        form = self._sandbox.caller.form
        args, kwargs = form.arguments(values)
        made = dict(zip(form.positional, args, strict=True)) | kwargs
        wanted = dict(call) if isinstance(call, Mapping) else dict(zip(names, call, strict=False))
        for name, value in (wanted | changes).items():
            if _constants(value) != (_constants(made[name]) if name in made else []):
                raise CompnetsError(
                    f"a law can change only the example's tensors, and this sets {name} to {value!r:.60}. "
                    "For another kind of call, use model.module"
                )


def _constants(argument: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(argument) if not tensors_in(leaf, "")]


class _StatedLaw(Law):
    def __init__(
        self, function: Callable[[Any, Example], Any], name: str, statement: str, scope: Scope, exact: bool
    ) -> None:
        super().__init__(modes=scope.modes)
        self.name, self._function, self._statement = name, function, statement
        self._scope, self._exact = replace(scope, modes=self._modes), exact

    def _clauses(self, profile: Profile) -> list[Clause]:
        if self._scope.axis:
            profile.require_axis(self._scope.axis)
        sides = partial(self._sides, profile)
        # The function knows the layout of the output alone, so it can judge only inner values that share it.
        return [
            Equation(
                self.name,
                self._statement,
                sides,
                scope=self._scope,
                inner=partial(sides, is_inner=True),
                remarks=Remarks(locatable=len(profile.outputs) == 1),
                tolerance=Tolerance(exact=self._exact),
            )
        ]

    def _sides(
        self, profile: Profile, model: Model, case: Case, *, is_inner: bool = False
    ) -> tuple[Tensors, Tensors]:
        if (
            is_inner
            and next(iter(model.outputs.values())).names != next(iter(profile.outputs.values())).names
        ):
            raise Inapplicable("the value is laid out otherwise")
        stated = StatedModel(profile, model, case, is_inner=is_inner)
        sides = self._function(stated, Example(profile, case, self._scope.axis))
        found = [_numeric(side) for side in sides] if isinstance(sides, tuple | list) else []
        if len(found) != 2 or not all(found):
            raise CompnetsError("a law must return two tensors, the sides of its equation")
        left, right = ({name: as_real(value).detach() for name, value in side.items()} for side in found)
        return left, right


def _numeric(side: Any) -> Tensors:
    """What the law returns is meant to be compared, even a number that stands alone."""
    as_tensor = partial(torch.tensor, dtype=torch.float64)
    return tensors_in(tree_map_only((bool, int, float), as_tensor, side), RETURN)


def law(
    equation: str,
    *,
    name: str | None = None,
    modes: Modes = None,
    min_len: int = 1,
    min_batch: int = 1,
    exact: bool = False,
    axis: str | None = None,
) -> Callable[[Callable[[Any, Example], Any]], Law]:
    """Make a law from a function `(model, example)` that returns the two sides of `equation`.

    `model(x)` runs the subject on an input in its example's form, `model(name=value)` changes single inputs,
    and `model.module` is the module itself. A side is a tensor, or any nesting of tensors. `axis` is the one
    that the search makes long. The law gets the same search, noise measurement, shrinking and replay as the
    built-in ones.

    >>> import compnets, torch
    >>> @compnets.law("f(-x) = -f(x)", modes=["eval"])
    ... def odd(model, example):
    ...     return model(-example.x), -model(example.x)
    >>> compnets.check(compnets.Subject(torch.nn.Tanh(), compnets.features(3)), [odd], effort=0.1).outcome
    'passed'
    """
    if not isinstance(equation, str):
        raise CompnetsError('state the equation as text: @compnets.law("f(x) = ...")')
    ordered = MODES if modes is None else checked_modes(modes)
    require_count("min_len", min_len, 1, LENGTH_LIMIT)
    require_count("min_batch", min_batch, 1, SMALL_BATCH)

    def decorate(function: Callable[[Any, Example], Any]) -> Law:
        title = name or function.__name__.strip("<>").replace("_", "-")
        scope = Scope(axis=axis, modes=ordered, least_batch=min_batch, least_length=min_len)
        return _StatedLaw(function, title, equation, scope, exact)

    return decorate
