"""No packed document, and no graph of a batch, reads another."""

from dataclasses import replace
from functools import partial

import torch

from compnets._support.errors import CompnetsError
from compnets.engine.judge.access import BySegment
from compnets.engine.law import (
    MODES,
    Case,
    Clause,
    Equation,
    Hints,
    Law,
    Model,
    Modes,
    Pattern,
    Profile,
    Scope,
    Tensors,
    checked_name,
    variant,
)
from compnets.subjects.axes import NODE, names_under
from compnets.subjects.structure import Segments


class SegmentIndependent(Law):
    """No segment reads another, where one argument tells the segments.

    `segments` holds an id at each position. `positions` start again in each segment, `offsets` are where each
    starts, and `starts` or `ends` flag its first or last position. Without any, a conventional name tells.

    Each graph of a batch must also get the output that it gets alone. Packed documents are checked in both
    modes, and graphs in eval mode, since batch norm mixes them in training by design. `modes` overrides that.

    >>> import compnets, torch
    >>> subject = compnets.Subject(
    ...     lambda x, document: x.cumsum(1),
    ...     example={"x": torch.randn(1, 4, 2), "document": torch.tensor([[0, 0, 1, 1]])},
    ...     axes={"x": "batch time _", "document": "batch time"},
    ... )
    >>> compnets.check(subject, [compnets.SegmentIndependent("document")]).outcome
    'falsified'
    """

    name = "segment-independent"
    _provable = True

    def __init__(
        self,
        segments: str | None = None,
        *,
        positions: str | None = None,
        offsets: str | None = None,
        starts: str | None = None,
        ends: str | None = None,
        modes: Modes = None,
    ) -> None:
        super().__init__(modes=modes)
        given = {
            "segments": segments,
            "restarts": positions,
            "offsets": offsets,
            "starts": starts,
            "ends": ends,
        }
        self._roles = tuple(
            (checked_name("the argument", name), role) for role, name in given.items() if name is not None
        )
        if len(self._roles) > 1:
            raise CompnetsError("give only one of segments, positions, offsets, starts and ends")

    def _hints(self) -> Hints:
        return Hints(roles=self._roles)

    def _clauses(self, profile: Profile) -> list[Clause]:
        leaves = profile.signature.leaves
        named = [
            each
            for key, _ in self._roles
            if not profile.subject.inputs
            for each in names_under(key, list(leaves), "input:")
        ]
        name = next(iter(named or profile.signature.segment_leaves()), None)
        if name is None or not isinstance(domain := leaves[name].domain, Segments):
            raise CompnetsError(
                "segment-independent needs the argument that gives each position's segment: give the Subject "
                'an example, and use SegmentIndependent("NAME"), or positions=, offsets=, starts= or ends='
            )
        leaf = leaves[name]
        axis, groups = domain.axis(leaf), leaf.axes.indexes
        profile.require_axis(axis)
        if any(axis in axes.strided for axes in profile.outputs.values()):
            raise CompnetsError(
                f"an output has neither one entry for each {axis} nor one for each segment. For the latter, "
                f'name the axes of {name} as "{leaf.axes} -> graph"'
            )
        if not profile.outputs_with(groups or axis) and not any(
            map(profile.outputs_with, profile.signature.edge_axes)
        ):
            profile.require_output_axis(axis)
        access = BySegment(name)
        is_graph = axis == NODE or (groups is not None and len(leaf.axes.named) == 1)
        scope = Scope(
            axis=axis,
            modes=self._chosen_modes or (("eval",) if is_graph else MODES),
            least_length=2,
            least_batch=2 if groups and groups == profile.batch_axis else 1,
            padded=False,
        )
        statement = f"f(x) = f(x') in each segment of {name} in which x = x'"
        clauses: list[Clause] = [
            Pattern("content", statement, access.sides, access=access, scope=replace(scope, cut="anywhere"))
        ]
        if is_graph and groups and len(profile.sizes[groups]) > 1:
            statement = f"f(x) in some segments of {name} = f(those segments alone)"
            clauses.append(
                Equation("alone", statement, partial(_alone, access), scope=replace(scope, effort=0.5))
            )
        if not is_graph:
            profile.leave_out_outputs_without(axis)
        return clauses


def _alone(access: BySegment, model: Model, case: Case) -> tuple[Tensors, Tensors]:
    signature = model.signature
    groups = str(signature.leaves[access.name].axes.indexes)
    graphs, whole = torch.arange(signature.sizes(case.x)[groups]), model(case.x)
    left: Tensors = {}
    right: Tensors = {}
    for first in (0, 1):
        apart = model(signature.take(case.x, groups, graphs[first::2]))
        together: Tensors = {}
        for labels in access.labels(signature, case.x):
            (axis,), members = labels.axes, (labels.values % 2 == first).nonzero()[:, 0]
            for name, y in whole.items():
                if axis in model.outputs[name]:
                    together[name] = model.outputs[name].select(together.get(name, y), axis, members)
        left |= variant(together, first)
        right |= variant({name: apart[name] for name in together}, first)
    return left, right
