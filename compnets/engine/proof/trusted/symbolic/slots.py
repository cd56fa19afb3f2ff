"""Views and writes in place. A graph never changes, so a write gives a tensor another node."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from compnets.engine.proof.trusted.stops import Unsupported
from compnets.engine.proof.trusted.symbolic import solver, terms
from compnets.engine.proof.trusted.symbolic.graph import Alternative, Choice, Index, Node, Rearranged
from compnets.engine.proof.trusted.symbolic.path import Path
from compnets.engine.proof.trusted.symbolic.rules import moves

OVERLAP = "it writes to memory that it also reads, at other places"


@dataclass(eq=False)
class Slot:
    """One tensor of the model. A view keeps its `parent`, so that a write through either is seen by both."""

    node: Node
    parent: "Slot | None" = None
    link: Rearranged | None = None  # from the parent to it; without one, they only may share memory
    seen: Node | None = None  # the parent's node when this one's was made
    is_stale: bool = False
    requires_grad: bool = False
    real: Tensor | None = None  # the model's own tensor, if it is no blank

    def read(self) -> Node:
        if self.parent is not None and (source := self.parent.read()) is not self.seen:
            self.is_stale |= self.link is None
            if self.link:
                self.node, self.seen = Rearranged(source, self.link.shape, self.link.to), source
        if self.is_stale:
            raise Unsupported("a tensor is read after a write to one that may share its memory")
        return self.node

    def root(self) -> "Slot":
        return self.parent.root() if self.parent else self

    def require_apart(self, operands: Sequence["Slot"], path: Path, is_elementwise: bool) -> None:
        """A kernel that writes to memory which it has still to read sees its own results."""
        for other in operands:
            if other.root() is not self.root():
                continue
            at = self.node.anywhere()
            other_at = tuple(terms.index(f"k{dim}", size) for dim, size in enumerate(other.node.shape))
            is_shared = terms.both(*map(terms.equal, self._in_root(at), other._in_root(other_at)))
            is_own = is_elementwise and len(at) == len(other_at) and self.node.shape == other.node.shape
            is_harmless = is_own and terms.both(*map(terms.equal, at, other_at))
            if not solver.impossible(*path.facts, *path.guards, is_shared, terms.negate(is_harmless)):
                raise Unsupported(OVERLAP)

    def _in_root(self, at: Index) -> Index:
        if self.parent is None:
            return at
        if self.link is None:
            raise Unsupported(OVERLAP)
        return self.parent._in_root(tuple(self.link.to(at)))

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

        def cases(at: Index) -> list[Alternative]:
            is_inside, own = back(at)
            return [Alternative(is_inside, new, own), Alternative(terms.negate(is_inside), old, at)]

        parent.write(Choice(old.shape, old.dtype, cases, is_known=old.is_known or new.is_known))
        self.seen = parent.node
