"""Views and writes in place. A graph never changes, so a write gives a tensor another node."""

from dataclasses import dataclass

from torch import Tensor

from compnets.engine.proof.trusted.stops import Unsupported
from compnets.engine.proof.trusted.symbolic import terms
from compnets.engine.proof.trusted.symbolic.graph import Case, Choice, Index, Move, Node
from compnets.engine.proof.trusted.symbolic.rules import moves


@dataclass(eq=False)
class Slot:
    """One tensor of the model. A view keeps its `parent`, so that a write through either is seen by both."""

    node: Node
    parent: "Slot | None" = None
    link: Move | None = None  # from the parent to it; without one, they only may share memory
    seen: Node | None = None  # the parent's node when this one's was made
    is_stale: bool = False
    requires_grad: bool = False
    real: Tensor | None = None  # the model's own tensor, if it is no blank

    def read(self) -> Node:
        if self.parent is not None and (source := self.parent.read()) is not self.seen:
            self.is_stale |= self.link is None
            if self.link:
                self.node, self.seen = Move(source, self.link.shape, self.link.to), source
        if self.is_stale:
            raise Unsupported("a tensor is read after a write to one that may share its memory")
        return self.node

    def root(self) -> "Slot":
        return self.parent.root() if self.parent else self

    def write(self, new: Node) -> None:
        self.node, parent = moves.alias(new, new, "never"), self.parent
        if parent is None:
            return
        if self.link is None:
            parent.root().is_stale, self.parent = True, None
            return
        if (back := self.link.back) is None:
            raise Unsupported("it writes to a view whose elements share memory")
        old = parent.read()

        def cases(at: Index) -> list[Case]:
            is_inside, own = back(at)
            return [Case(is_inside, new, own), Case(terms.negate(is_inside), old, at)]

        parent.write(Choice(old.shape, old.dtype, cases, is_known=old.is_known or new.is_known))
        self.seen = parent.node
