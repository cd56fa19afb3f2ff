"""Positions of an axis do not read each other, or some outputs do not read some inputs or weights at all."""

from collections.abc import Sequence
from functools import partial

import torch

from compnets._support.errors import CompnetsError
from compnets.engine.judge.access import ByName, is_real
from compnets.engine.law import Case, Clause, Model, Modes, Pattern, Profile, Scope, Tensors, checked_name
from compnets.engine.sandbox.weights import normal_like, unit
from compnets.laws.reads.alignment import Alignment, one_to_one
from compnets.laws.reads.pattern import Reads
from compnets.subjects.axes import RETURN, TIME, is_output, names_under

Names = Sequence[str] | str


class Independent(Reads):
    """No position of `axis` reads another. Or else: `outputs` read none of the inputs and parameters `of`.

    A name in `of` is an input, a parameter, or a submodule with all its parameters. By default every output
    is meant. On the command line, join several names with `+`.

    >>> import compnets, torch
    >>> def both(x, hint):
    ...     return {"plain": x.tanh(), "helped": x + hint}
    >>> subject = compnets.Subject(both, example={"x": torch.randn(2, 3), "hint": torch.randn(2, 3)})
    >>> laws = [compnets.Independent(of=["hint"], outputs=[name]) for name in ("plain", "helped")]
    >>> [each.evidence for each in compnets.check(subject, laws).results]
    ['proved', 'counterexample']
    """

    name = "independent"

    def __init__(
        self, axis: str | None = None, *, of: Names = (), outputs: Names = (), modes: Modes = None
    ) -> None:
        self._of, self._outputs = _listed("of", of), _listed("outputs", outputs)
        if bool(axis) == bool(self._of) or (axis and self._outputs):
            raise CompnetsError(
                'independent needs axis="NAME", or else of=["NAME", ...] and perhaps outputs=[...]'
            )
        super().__init__(lambda q, k: q == k, axis or TIME, modes=modes)

    def _statement(self) -> str:
        return f"f(x) = f(x') at each position along {self._axis} at which x = x'"

    def _alignments(self, profile: Profile) -> list[Alignment]:
        return one_to_one(profile, self._axis, self.name)

    def _clauses(self, profile: Profile) -> list[Clause]:
        if not self._of:
            return super()._clauses(profile)
        known = list(profile.outputs | profile.train_outputs)
        keys = [key if is_output(key) else f"{RETURN}.{key}" for key in self._outputs]
        outputs = tuple(name for key in keys for name in names_under(key, known, "output in outputs:"))
        access = _access(profile, self._of)
        statement = f"{', '.join(outputs) or 'the output'} stays as it is when {', '.join(self._of)} changes"
        sides = partial(_sides, profile, access)
        return [
            Pattern(
                self.name,
                statement,
                sides,
                access=access,
                outputs=outputs or None,
                scope=Scope(modes=self._modes, generic=True),
            )
        ]


def _listed(what: str, names: Names) -> list[str]:
    if not isinstance(names, Sequence):
        raise CompnetsError(f"{what} is a list of names, not {names!r}")
    return [
        checked_name(f"each of {what}", name)
        for name in (names.split("+") if isinstance(names, str) else names)
    ]


def _access(profile: Profile, keys: list[str]) -> ByName:
    module, leaves = profile.sandbox.module, profile.signature.leaves
    first_names = {id(weight): name for name, weight in module.named_parameters()}
    weights = {
        name: first_names[id(weight)] for name, weight in module.named_parameters(remove_duplicate=False)
    }
    names = [
        name for key in keys for name in names_under(key, [*leaves, *weights], "input or parameter in of:")
    ]
    if fixed := [name for name in names if name in leaves and not leaves[name].domain.free]:
        raise CompnetsError(f'{fixed[0]} is not varied freely; give it the role "data"')
    return ByName(
        tuple(name for name in names if name in leaves),
        tuple(weights[name] for name in names if name in weights),
    )


def _sides(profile: Profile, access: ByName, model: Model, case: Case) -> tuple[Tensors, Tensors]:
    def with_other_weights(values: Tensors) -> Tensors:
        generator = torch.Generator().manual_seed(case.seed)
        for weight in map(profile.sandbox.module.get_parameter, dict.fromkeys(access.parameters)):
            weight.data = weight.data + unit(weight.data) * normal_like(
                weight.data, generator
            )  # until the next reset
        return profile.sandbox.call(values)

    plain = model(case.x)
    changed = model(case.x | {name: case.other[name] for name in access.inputs}, with_other_weights)
    for name, y in plain.items():
        if y.shape == changed[name].shape:
            changed[name] = changed[name].where(
                is_real(model.signature, case.x, model.outputs[name], y.shape).to(y.device), y
            )
    return plain, changed
