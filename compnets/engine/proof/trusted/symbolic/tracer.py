"""Running a model's own Python on tensors that have no values and no sizes.

The model is handed blanks on the meta device. Every call of torch comes to the tracer, which applies the rule
of that name to the blanks' nodes and hands back new blanks. No kernel runs, so the cost is the same for any
size and any number of weights. A blank is no fake tensor of torch's, so libraries do not know that they are
traced, and go the way that they go in a real call.

Calls whose arguments are all constants are simply made. A function that torch writes in Python is entered,
so that rules are needed only for those beneath it.
"""

import re
from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from compnets.engine.proof.trusted.holdings import Holdings, is_plain
from compnets.engine.proof.trusted.stops import Stopped, Unsupported, here
from compnets.engine.proof.trusted.symbolic import terms
from compnets.engine.proof.trusted.symbolic.calls import (
    ABOUT_FORM,
    ABOUT_PLACE,
    QUESTIONS,
    TorchCall,
    is_in_place,
    is_recorded,
    leaves_of,
    made,
    mapped,
    name_of,
    require_torchs_own,
)
from compnets.engine.proof.trusted.symbolic.graph import Node, Rearranged, Shape, Source
from compnets.engine.proof.trusted.symbolic.path import Branch, Fractional, Path, Whole, shown
from compnets.engine.proof.trusted.symbolic.pieces import Pieces, splits_to_be_joined
from compnets.engine.proof.trusted.symbolic.rules import RULES, indexing, moves, pointwise, sources, unknown
from compnets.engine.proof.trusted.symbolic.slots import Slot
from compnets.engine.proof.trusted.watch import Watch, unwatched
from compnets.engine.sandbox.flex.pairs import contents_of

UNKNOWN_BRANCH = "branch "
MOST_NESTED = 12  # functions of torch's Python inside one another
_RANDOM = re.compile(
    r"rand|normal|bernoulli|uniform|multinomial|poisson|dropout|exponential|cauchy|geometric|rrelu|gamma$|dirichlet|binomial|empty"
)
# These are computed here, but torch may return a view.
_MAY_SHARE = frozenset({"view_as_real", "view_as_complex", "real", "imag", "conj", "positive", "einsum"})
_WINDOWED = frozenset({"lt", "le", "gt", "ge", "add", "sub", "remainder", "floor_divide", "tril", "triu"})
_NOT_ENTERED = ("max_pool", "unflatten")  # their Python only calls itself again, by way of the tracer
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class Tracer(TorchFunctionMode):
    def __init__(
        self, path: Path, module: nn.Module, holdings: Holdings, watch: Watch, cast: torch.dtype | None
    ) -> None:
        """With `cast`, the model is traced as if `module.to(cast)` had been called."""
        super().__init__()
        self._path, self._holdings, self._watch, self._cast = path, holdings, watch, cast
        self._names = {id(each): name for name, each in (*module.named_buffers(), *module.named_parameters())}
        self._slots: dict[int, tuple[Tensor, Slot]] = {}  # keeps each tensor alive, so that its id is its own
        self._made: set[Any] = set()  # the storages of constants that were made on this path
        self._users: dict[Any, list[Slot]] = {}  # of each real storage
        self._written: dict[Any, Slot] = {}
        self._pieces: Pieces | None = None
        self._depth, self._dispatch_modes = 0, torch._C._len_torch_dispatch_stack()
        self.calls: list[TorchCall] = []

    def blank(self, node: Node, slot: Slot | None = None) -> Tensor:
        tensor = torch.empty((1,) * node.ndim, dtype=node.dtype, device="meta")
        self._slots[id(tensor)] = tensor, slot or Slot(node)
        return tensor

    def node(self, tensor: Tensor) -> Node:
        return self._slot(tensor).read()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        path, name, kwargs = self._path, name_of(func), kwargs or {}
        if path.stop is not None:
            raise Stopped
        try:
            if name in ("grad", "backward"):
                raise Unsupported("the model takes gradients in its forward")
            with unwatched():
                require_torchs_own(func, types)
                if torch._C._len_torch_dispatch_stack() > self._dispatch_modes:
                    raise Unsupported("a dispatch mode of the model's may change what torch's functions do")
            if func is contents_of:  # a write gives a tensor another node
                with unwatched():
                    return self.node(args[0])
            if type(func) is FunctionType and not name.startswith(_NOT_ENTERED):
                result = self._enter(func, args, kwargs)
            else:
                with unwatched():
                    result = self._call(func, name, args, kwargs)
        except Unsupported as error:
            path.end(str(error), name)
        if not self._depth and is_recorded(name):
            with unwatched():
                self.calls.append(made(name, args, kwargs, result, self.shape))
        return result

    def _enter(self, func: FunctionType, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._depth > MOST_NESTED:
            raise Unsupported("a function of torch has no rule")
        self._depth += 1
        try:
            with self:
                return _without_dispatch(func)(*args, **kwargs)
        finally:
            self._depth -= 1

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        leaves = list(leaves_of([args, list(kwargs.values())]))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        if name in QUESTIONS and tensors:
            return self._answer(func, name, tensors[0], args, kwargs)
        if kwargs.pop("out", None) is not None or name.startswith("foreach"):
            raise Unsupported("it may write to any argument")
        writes = is_in_place(func)
        if not tensors and name not in RULES and any(type(each) is Whole for each in leaves):
            args, leaves = (
                mapped(lambda each: int(each) if type(each) is Whole else each, args),
                list(leaves_of(list(kwargs.values()))),
            )
        is_concrete = not any(type(each) in (Whole, Fractional) for each in leaves) and not _RANDOM.search(
            name
        )
        if (
            is_concrete
            and all(map(self._is_constant, tensors))
            and not (writes and self._is_followed(tensors[0]))
        ):
            return self._for_real(func, args, kwargs, tensors)
        if self._watch.is_inside_a_try():
            raise Unsupported("the model catches errors round it, and so may go another way")
        if name in ("item", "as bool", "as int", "as index", "as float", "is_nonzero"):
            return self._to_python(name, self.node(tensors[0]))
        if name in ("retain_grad", "register_hook"):
            raise Unsupported("the model takes gradients in its forward")
        try:
            return self._by_rule(func, name, args, kwargs, tensors, writes)
        except (moves.Refused, Unsupported):
            raise
        except Exception as error:  # a rule that fails must not pass for a model that raises
            raise Unsupported(
                f"it is called in a form that has no rule ({type(error).__name__}: {error})"
            ) from error

    # Tensors

    def _slot(self, tensor: Tensor) -> Slot:
        if id(tensor) not in self._slots:
            if not is_plain(tensor) or (tensor.is_meta and not self._holdings.holds(tensor)):
                raise Unsupported(
                    "a tensor is sparse, nested or wrapped, or was made by code that cannot be followed"
                )
            self._slots[id(tensor)] = (
                tensor,
                Slot(self._held(tensor), requires_grad=tensor.requires_grad, real=tensor),
            )
            self._users.setdefault(tensor.untyped_storage(), []).append(self._slots[id(tensor)][1])
        slot = self._slots[id(tensor)][1]
        if slot.real is None and tensor._version:
            raise Unsupported("a tensor was written by code that cannot be followed")
        if slot.real is not None and self._written.get(tensor.untyped_storage(), slot) is not slot:
            raise Unsupported("a tensor is read after a write to one that shares its memory")
        return slot

    def _held(self, tensor: Tensor) -> Node:
        if self._is_constant(tensor):
            return sources.constant(self._as_cast(tensor))
        name = self._names.get(id(tensor), id(tensor))
        is_wild = self._holdings.kind_of(tensor) == "huge"
        return Source("weight", name, tensor.shape, self._dtype(tensor), is_wild)

    def _is_constant(self, tensor: Tensor) -> bool:
        if tensor.is_meta or not is_plain(tensor) or tensor.untyped_storage() in self._written:
            return False
        return tensor.untyped_storage() in self._made or self._holdings.kind_of(tensor) == "constant"

    def _is_followed(self, tensor: Tensor) -> bool:
        """So that a write must be followed too, and not made."""
        return tensor.untyped_storage() in self._users or tensor.untyped_storage() not in self._made

    def _dtype(self, tensor: Tensor) -> torch.dtype:
        is_cast = self._cast and id(tensor) in self._names and tensor.is_floating_point()
        return self._cast if self._cast and is_cast else tensor.dtype

    def _as_cast(self, value: Any) -> Any:
        return value.to(self._dtype(value)) if isinstance(value, Tensor) else value

    def _of_cast_type(self, value: Any) -> Any:
        """As `_as_cast`, without the cost of a copy."""
        if not isinstance(value, Tensor) or self._dtype(value) == value.dtype:
            return value
        return torch.empty_like(value, dtype=self._dtype(value), device="meta")

    def shape(self, tensor: Tensor) -> Shape:
        return self._slots[id(tensor)][1].node.shape if id(tensor) in self._slots else tuple(tensor.shape)

    def _for_real(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        args, kwargs = (
            mapped(self._as_cast, args),
            {key: mapped(self._as_cast, each) for key, each in kwargs.items()},
        )
        result, given = func(*args, **kwargs), {each.untyped_storage() for each in tensors}
        if tensors and args and result is args[0]:  # a cast that changes nothing gives the tensor itself
            return tensors[0]
        new = [each for each in leaves_of(result) if isinstance(each, Tensor) and is_plain(each)]
        self._made |= {each.untyped_storage() for each in new} - given
        return result

    def _answer(self, func: Any, name: str, tensor: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is Tensor.requires_grad_:  # as gradient checkpointing does to a frozen embedding's output
            if self._slot(tensor).real is not None:
                raise Unsupported("the model changes which of its tensors need gradients")
            self._slot(tensor).requires_grad = bool(
                args[1] if args[1:] else kwargs.get("requires_grad", True)
            )
            return tensor
        self._watch.asks_for_gradients |= name == "requires_grad"
        if name in ABOUT_PLACE and tensor.is_meta:
            return func(torch.empty(0, device=self._path.device))
        slot = self._slots.get(id(tensor), (None, None))[1]
        if slot is None or slot.real is not None or name in ABOUT_FORM:
            if name in ABOUT_FORM:
                args = mapped(self._of_cast_type, args)
            return func(*args, **kwargs)
        if name == "requires_grad":
            return slot.requires_grad
        if self._pieces:
            raise Unsupported("the size of a piece of a split is read")
        dim = args[1] if args[1:] else kwargs.get("dim")
        if name in ("numel", "nelement"):
            return shown(terms.product(slot.node.shape))
        return torch.Size(map(shown, slot.node.shape)) if dim is None else shown(slot.node.shape[dim])

    def _to_python(self, name: str, node: Node) -> Any:
        """A truth may reach Python, since both ways are then followed, and so may a number that sizes fix."""
        moves.require(terms.equal(terms.product(node.shape), 1), "only one element can be a Python number")
        if name in ("as bool", "is_nonzero") or (name == "item" and node.dtype == torch.bool):
            flag = pointwise.cast(moves.reshaped(node, ()), torch.bool)
            question = flag.formula(())
            question = (
                terms.holds(f"{UNKNOWN_BRANCH}{self._path.number('branch')}")
                if question is None
                else question
            )
            answer = self._path.decide(question)
            self._path.branches.append(Branch(flag, answer, here("a branch on a value")))
            return answer
        value = node.formula((0,) * node.ndim)
        if value is None or node.dtype.is_floating_point or not terms.is_about_sizes(value):
            raise Unsupported("a value that is not constant reaches Python")
        return shown(value) if name == "item" else {"as float": float}.get(name, int)(shown(value))

    # Rules

    def _by_rule(
        self, func: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], writes: bool
    ) -> Any:
        slots = [self._slot(each) for each in tensors]
        nodes = {id(tensor): slot.read() for tensor, slot in zip(tensors, slots, strict=True)}

        def for_the_rule(value: Any) -> Any:
            if isinstance(value, Tensor):
                return nodes[id(value)]
            if type(value) is type:  # as in `dtype=int`
                return torch.empty(0, dtype=value).dtype  # type: ignore[call-overload]
            return value.term if type(value) is Whole else value

        args = [*mapped(for_the_rule, [kwargs.pop("input")] if "input" in kwargs and not args else args)]
        kwargs = {_KEYWORDS.get(key, key): mapped(for_the_rule, each) for key, each in kwargs.items()}
        if func is Tensor.where:  # the one method that takes its operands in another order than its function
            args[:2] = [kwargs.pop("condition"), args[0]] if "condition" in kwargs else args[1::-1]
        if name == "setitem":
            view, indices = indexing.split_index(*args[:2])
            target = self._linked(view, tensors[:1], nodes)
            target.require_apart(slots[1:], self._path, is_elementwise=not indices)
            self._write(target, indexing.assigned(view, indices, args[2]))
            return None
        if writes:
            slots[0].require_apart(slots[1:], self._path, name in pointwise.NAMES or name == "copy")
        if name in ("batch_norm", "instance_norm") and args[5]:
            for tensor in tensors:
                if any(nodes[id(tensor)] is each for each in args[3:5]):  # the running statistics
                    self._write(self._slot(tensor), Source("memory", None, tensor.shape, self._dtype(tensor)))
        result = self._result(func, name, args, kwargs, writes)
        requires_grad = (
            torch.is_grad_enabled()
            and name not in ("detach", "data")
            and any(each.requires_grad for each in slots)
        )
        if writes:
            if (
                not all(map(moves.same, result.shape, slots[0].node.shape))
                or result.ndim != slots[0].node.ndim
                or (
                    isinstance(result, Rearranged)
                    and result.shares == "always"
                    and name not in ("copy", "fill")
                )
            ):
                raise Unsupported("it changes a tensor's shape in place")
            self._write(slots[0], pointwise.cast(result, slots[0].node.dtype))
            slots[0].requires_grad |= requires_grad
            return tensors[0]

        def handed_back(node: Any) -> Any:
            if not isinstance(node, Node):
                return node
            if tensors and node is nodes[id(tensors[0])]:
                return tensors[0]
            slot = self._linked(node, tensors, nodes)
            if name in _MAY_SHARE:
                slot = Slot(node, slots[0], None, nodes[id(tensors[0])])
            slot.requires_grad = (
                requires_grad
                and node.dtype.is_floating_point
                and not _RANDOM.search(name.replace("dropout", ""))
                and "_like" not in name
                and not name.startswith("new_")
            )
            return self.blank(node, slot)

        return mapped(handed_back, result)

    def _result(self, func: Any, name: str, args: list[Any], kwargs: dict[str, Any], writes: bool) -> Any:
        if name in ("split", "split_with_sizes") and (piece := self._as_one_piece(*args, **kwargs)):
            return (piece,)
        if name == "cat" and self._pieces:
            self._pieces.require_joined(*args, **kwargs)
            self._pieces = None
        if name in _WINDOWED and isinstance(args[0], Node) and (args[0].is_known or name.startswith("tri")):
            self._path.windows |= {abs(each) for each in (*args, *kwargs.values()) if type(each) is int}
        if name in pointwise.NAMES:
            result = pointwise.elementwise(name, _out_of_place(func) if writes else func, args, kwargs)
        elif rule := RULES.get(f"{name}_" if writes and f"{name}_" in RULES else name):
            result = rule(*args, **kwargs)
        elif writes or _RANDOM.search(name):
            raise Unsupported(unknown.NO_RULE)
        else:
            result = unknown.unknown(name, func, args, kwargs)
        if self._pieces:
            self._pieces.follow(name, args, kwargs, result)
        return result

    def _as_one_piece(self, x: Node, split_size: Any, dim: int = 0) -> Node | None:
        place = here("split")
        if (
            dim
            or type(x.shape[0]) is int
            or type(split_size) is not int
            or not (splits := splits_to_be_joined(place.file, place.line))
        ):
            return None
        piece, self._path.has_pieces = moves.alias(x, x), True
        self._pieces = self._pieces or Pieces(x.shape[0], split_size, splits)
        self._pieces.add(piece, split_size)
        return piece

    def _linked(self, node: Node, tensors: list[Tensor], nodes: dict[int, Node]) -> Slot:
        """The slot of a result: a view of an operand's, if it came from that by views alone."""
        for tensor in tensors:
            if node is nodes[id(tensor)]:
                return self._slot(tensor)
        if not isinstance(node, Rearranged) or node.shares == "never":
            return Slot(node)
        parent = self._linked(node.source, tensors, nodes)
        return Slot(node, parent, node if node.shares == "always" else None, node.source)

    def _write(self, slot: Slot, new: Node) -> None:
        root = slot.root()
        if root.real is not None:
            storage = root.real.untyped_storage()
            self._written[storage] = root
            for other in self._users[storage]:
                other.is_stale |= other is not root
            if storage not in self._made:
                self._holdings.changes(root.real)
        slot.write(new)


@cache
def _out_of_place(func: Any) -> Callable[..., Tensor]:
    """On a stand-in of one element, which the function may then write to."""
    return lambda x, *args, **kwargs: func(x.clone(), *args, **kwargs)


@cache
def _without_dispatch(func: FunctionType) -> FunctionType:
    """The function, without the test at its top that would hand it to the tracer again."""
    tests = dict.fromkeys(
        ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic"), lambda *_: False
    )
    scope = func.__globals__ | tests
    if "overrides" in func.__code__.co_names:  # some ask by `torch.overrides.has_torch_function`
        raise Unsupported("a function of torch has no rule")
    entered = FunctionType(func.__code__, scope, func.__name__, func.__defaults__, func.__closure__)
    entered.__kwdefaults__ = func.__kwdefaults__
    return entered
