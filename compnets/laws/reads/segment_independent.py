"""No packed document, and no graph of a batch, reads another."""

from collections.abc import Iterable
from typing import Any

import torch

from compnets._support.errors import CompnetsError
from compnets.engine.judge.reads import Labels, Reads
from compnets.engine.law import (
    MODES,
    Case,
    Clause,
    Equation,
    Hints,
    Law,
    Mode,
    Model,
    Pattern,
    Profile,
    Scope,
    Tensors,
    checked_name,
    variant,
)
from compnets.subjects.axes import NODE
from compnets.subjects.signature import Signature


class SegmentIndependent(Law):
    """The argument `segments` gives each position's segment, and no segment reads another.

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

    def __init__(self, segments: str | None = None, *, modes: Iterable[Mode] | None = None) -> None:
        self._segments = None if segments is None else checked_name("segments", segments)
        super().__init__(modes=modes)

    def _hints(self) -> Hints:
        return Hints(segments=self._segments)

    def _clauses(self, profile: Profile) -> list[Clause]:
        name = self._segments or next(iter(profile.signature.segment_leaves()), None)
        if name is None or name not in profile.signature.leaves or profile.subject.inputs:
            raise CompnetsError(
                "segment-independent needs the argument that gives each position's segment: give the Subject "
                'an example, and use SegmentIndependent("NAME")'
            )
        leaf = profile.signature.leaves[name]
        axis, groups = leaf.along, leaf.axes.indexes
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
        segments = _Segments(name)
        is_graph = axis == NODE or (groups is not None and len(leaf.axes.named) == 1)
        modes = self._chosen_modes or (("eval",) if is_graph else MODES)
        equation = f"f(x) = f(x') in each segment of {name} in which x = x'"
        cases: dict[str, Any] = {"axis": axis, "modes": modes, "least_length": 2, "padded": False}
        cases["least_batch"] = 2 if groups and groups == profile.batch_axis else 1
        clauses = [
            Pattern(
                "content",
                equation,
                Reads(segments.labels).sides,
                reads=Reads(segments.labels),
                scope=Scope(cut="anywhere", **cases),
            )
        ]
        if is_graph and groups and len(profile.sizes[groups]) > 1:
            equation = f"f(x) in some segments of {name} = f(those segments alone)"
            clauses.append(Equation("alone", equation, segments.alone, scope=Scope(effort=0.5, **cases)))
        return clauses


class _Segments:
    def __init__(self, name: str) -> None:
        self._name = name

    def labels(self, signature: Signature, values: Tensors) -> list[Labels]:
        """Positions, the edges between them, and what there is one of for each segment."""
        leaf = signature.leaves[self._name]
        ids = values[self._name].cpu().long()
        ids = ids[tuple(0 if axis not in leaf.axes.named else slice(None) for axis in leaf.axes.names)]
        named = leaf.axes.named
        axes = (*(axis for axis in named if axis != leaf.along), leaf.along)
        labels = [Labels(axes, ids.movedim(named.index(leaf.along), -1))]
        if groups := leaf.axes.indexes:
            labels.append(Labels((groups,), torch.arange(signature.sizes(values)[groups])))
        for edges, nodes in signature.edge_axes.items():
            if (nodes,) == axes:
                labels.append(Labels((edges,), ids[signature.ends(values, edges)[0].cpu()]))
        return labels

    def alone(self, model: Model, case: Case) -> tuple[Tensors, Tensors]:
        signature = model.signature
        groups = str(signature.leaves[self._name].axes.indexes)
        graphs, whole = torch.arange(signature.sizes(case.x)[groups]), model(case.x)
        left: Tensors = {}
        right: Tensors = {}
        for first in (0, 1):
            apart = model(signature.take(case.x, groups, graphs[first::2]))
            together: Tensors = {}
            for labels in self.labels(signature, case.x):
                (axis,), members = labels.axes, (labels.values % 2 == first).nonzero()[:, 0]
                for name, y in whole.items():
                    if axis in model.outputs[name]:
                        together[name] = model.outputs[name].select(together.get(name, y), axis, members)
            left |= variant(together, first)
            right |= variant({name: apart[name] for name in together}, first)
        return left, right
