"""What a few forwards show of a model: the sizes that it takes, its inner axes, and what it costs."""

import re
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from torch import Tensor, nn

from compnets._support.errors import CompnetsError
from compnets.engine.bench import Bench, Inapplicable, Mode, ModelRaised, Setting
from compnets.engine.interceptors import Census
from compnets.engine.masks import masked_call, needs_mask

DEFAULT_LENGTH = 520  # two whole chunks of 256 and the start of a third
LARGEST_BATCH = 256
_LIMIT_NAME = re.compile(r"len|pos|block|ctx|context|seq|window|limit|max|time|step|^_?[TLN]$")


@dataclass
class Survey:
    bench: Bench
    lengths: range = range(0)
    largest_batch: int = LARGEST_BATCH
    stateful: bool = False
    axes: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    _cost: tuple[float, ...] = ()

    def output_shape(self, length: int) -> tuple[int, ...]:
        """The shape of one row's output. Raises if the model refuses the length."""
        if length not in self._shapes:
            self._shapes[length] = tuple(self._run(2, length).shape[1:])
        return self._shapes[length]

    def require_time_axis(self, *, may_be_fixed: bool = False) -> None:
        """Refuse an output whose axis 1 is not time: a law on the wrong axis would be a false verdict."""
        short, long = self.lengths[0], self.lengths[-1]
        first, last = self.output_shape(short), self.output_shape(long)
        fixed = first[:1] == last[:1] and short != long
        if not last or first[1:] != last[1:] or (fixed and not (may_be_fixed and len(last) > 1)):
            raise CompnetsError(
                f"the output has the wrong shape: lengths {short} and {long} gave {[2, *first]} and "
                f"{[2, *last]}, but this law needs [batch, time, ...], where axis 1 alone grows with the "
                "input. Rearrange it with Subject(..., output=...)"
            )

    def length_from(self, least: int) -> int:
        """The first length that the model takes from `least` on, or else its longest."""
        return self.lengths[min(bisect_left(self.lengths, least), len(self.lengths) - 1)]

    def seconds(self, batch: int, length: int) -> float:
        """The rough cost of one trial. It comes from counts, not clocks, so a seed fixes the search."""
        setup, per_step, per_token, per_pair = self._cost
        return setup + length * (per_step + batch * (per_token + length * per_pair))

    def _run(self, batch: int, length: int, census: Census | None = None, mode: Mode = "eval") -> Tensor:
        self.bench.load(Setting(mode=mode))
        x, _ = self.bench.subject.inputs.draw(batch, length, seed=0)
        return self.bench.forward(self.bench.prepare(x), watcher=census)

    def _refusal(self, length: int) -> ModelRaised | None:
        try:
            self.output_shape(length)
        except ModelRaised as error:
            return error
        return None

    def _find_lengths(self) -> None:
        inputs = self.bench.subject.inputs
        top = inputs.max_len or max(DEFAULT_LENGTH, 3 * inputs.shortest)
        lengths = range(inputs.shortest, top + 1, inputs.multiple_of or 1)
        if (refusal := self._refusal(lengths[0])) is not None:
            first = None if inputs.min_len else next((n for n in lengths if not self._refusal(n)), None)
            if first is None:
                raise refusal
            later = range(first + lengths.step, min(2 * first, top) + 1, lengths.step)
            second = next((n for n in later if not self._refusal(n)), top + 1)
            lengths = range(first, top + 1, second - first)
            self.notes.append(f"the model raises below length {first}")
        if (refusal := self._refusal(lengths[-1])) is not None:
            if inputs.max_len:
                raise refusal
            lengths = lengths[: _count_accepted(lengths, lambda n: self._refusal(n) is not None)]
            self._require_declared_limit(lengths[-1], lengths.step)
            self.notes.append(f"the model takes lengths up to {lengths[-1]}")
        elif not inputs.max_len and (window := self._window(lengths)):
            lengths = range(lengths[0], window + 1, lengths.step)
            self.notes.append(f"the model crops its input to {window} positions")
        self.lengths = lengths

    def _window(self, lengths: range) -> int | None:
        """The length to which a model silently crops longer inputs."""
        first, last = self.output_shape(lengths[0]), self.output_shape(lengths[-1])
        if first[:1] != (lengths[0],) or not last or not lengths[0] < last[0] < lengths[-1]:
            return None
        return last[0] if last[0] in lengths and self.output_shape(last[0]) == last else None

    def _require_declared_limit(self, limit: int, step: int) -> None:
        """A crash on long inputs is a limit only if the model holds or names that number."""
        refusal = self._refusal(limit + step)
        assert refusal is not None
        named = re.search(rf"(?<![\d.]){limit}(?!\d)", str(refusal.__cause__))
        # Position tables often keep a row or two for padding and special tokens.
        if not named and _declared_sizes(self.bench.module).isdisjoint(range(limit, limit + step + 2)):
            raise CompnetsError(
                f"{refusal}. If {limit} is its limit, say so with --max-len {limit} or max_len"
            )

    def _find_largest_batch(self) -> None:
        def refuses(batch: int) -> bool:
            try:
                self._run(batch, self.lengths[0])
            except ModelRaised:
                return True
            return False

        self.largest_batch = max(8, min(LARGEST_BATCH, 4096 // self.lengths[0]))
        if refuses(self.largest_batch):
            # Below 8 it is a fault and no limit, and the search reports it.
            self.largest_batch = max(8, _count_accepted(range(1, self.largest_batch + 1), refuses))
            self.notes.append(f"the model raises on batches above {self.largest_batch}")

    def _count_work(self) -> None:
        short, long = self.length_from(11), self.length_from(67)
        few, many = Census(), Census()
        self._run(2, short, few)
        self._run(2, long, many)
        self.stateful = self.bench.left_traces()
        with suppress(ModelRaised, Inapplicable):  # the search reports a crash in train mode
            self._run(2, short, mode="train")
            self.stateful |= self.bench.left_traces()
        module = self.bench.module
        inner = (few.axes & many.axes) | _declared_sizes(module) | {self.bench.subject.inputs.size}
        self.axes = sorted(size for size in inner if 2 <= size <= max(self.lengths[-1], LARGEST_BATCH))

        span = max(long - short, 1)
        operations_per_step = max(many.operations - few.operations, 0) / span
        elements_per_token = few.elements / (2 * short)
        elements_per_pair = max(many.elements / (2 * long) - elements_per_token, 0) / span
        products = [
            p
            for part in module.modules()
            if not isinstance(part, nn.Embedding)
            for p in part.parameters(False)
        ]
        parameters = list(module.parameters())
        operations = max(few.operations - short * operations_per_step, 0)
        self._cost = (
            1e-3 + 8e-5 * len(parameters) + 4e-9 * sum(p.numel() for p in parameters) + 2e-5 * operations,
            1.5e-5 * operations_per_step,
            4e-9 * elements_per_token + 6e-11 * sum(p.numel() for p in products) + 2e-7,
            # Fused attention hides its pairs from the count.
            3e-9 * elements_per_pair + 1e-8,
        )


def survey(bench: Bench) -> Survey:
    if needs_mask(bench):
        bench.masked = masked_call(bench)
    found = Survey(bench)
    found._find_lengths()
    found._find_largest_batch()
    found._count_work()
    return found


def _count_accepted(sizes: range, refuses: Callable[[int], bool]) -> int:
    return max(1, bisect_left(sizes, True, key=refuses))


def _declared_sizes(module: nn.Module) -> set[int]:
    """Numbers that could be a length limit or a block size: table rows, own tensors and named settings."""
    sizes: set[int] = set()
    for part in module.modules():
        if isinstance(part, nn.Embedding):
            sizes.add(part.num_embeddings)
        elif not type(part).__module__.startswith("torch.nn."):
            own = {**vars(type(part)), **vars(part), **part._parameters, **part._buffers}
            for holder in (own.get("config"), own.get("cfg"), own.get("args")):
                own |= getattr(holder, "__dict__", {})
            for name, value in own.items():
                if isinstance(value, Tensor):
                    sizes.update(value.shape)
                elif type(value) is int and (_LIMIT_NAME.search(name) or "chunk" in name):
                    sizes.add(value)
    return sizes
