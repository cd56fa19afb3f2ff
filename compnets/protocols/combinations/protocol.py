"""Training without chosen ordered pairs, beside a control that was trained on a random split."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compnets._support.errors import USER_FAULTS, CompnetsError
from compnets.protocols.ablation.effects import require_margin
from compnets.protocols.combinations.split import as_pairs, holds, split_by_pairs
from compnets.protocols.combinations.summary import CONTROL, HELD_OUT, summarise
from compnets.protocols.runner.batches import (
    Batch,
    Batches,
    as_batch,
    checksum,
    is_divisible,
    rows,
    size,
    tensors,
)
from compnets.protocols.runner.experiment import Cell, Experiment
from compnets.protocols.training.supervised import Supervised, blaming


@dataclass(frozen=True, kw_only=True)
class HeldOutCombinations(Supervised):
    """Tests the claim that never seeing a pair in training costs less than `margin` where it occurs.

    Args:
        data: All the `(inputs, targets)`, with an example a row.
        pairs: The ordered pairs of tokens to hold out.
        margin: The largest drop from the control's score that would still count as generalising.
        tokens: From inputs to their `[rows, time]` tokens. By default the inputs, or their `input_ids`.
        adjacent: Whether a pair's second token must follow its first at once, or anywhere after it.

    >>> import torch
    >>> words = torch.cartesian_prod(*[torch.arange(3)] * 4)
    >>> study = HeldOutCombinations(
    ...     model=lambda: torch.nn.Embedding(3, 3), data=(words, words), pairs=[(0, 2)], margin=0.05
    ... )
    >>> study.seeds
    5
    """

    data: Batch
    pairs: Sequence[tuple[int, int]]
    margin: float
    tokens: Callable[[Any], Tensor] | None = None
    adjacent: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_margin(self.margin)
        if not all(isinstance(token, int) for pair in as_pairs(self.pairs) for token in pair):
            raise CompnetsError("pairs must be of token ids, as the inputs hold them, such as [(3, 7)]")

    def _experiment(self) -> Experiment:
        data = as_batch(self.data, "data")
        if not is_divisible(data):
            raise CompnetsError("every tensor of data must have a row an example")
        with blaming("tokens"):
            sequences = self._tokens_in(data[0])
        split = split_by_pairs(sequences, self.pairs, adjacent=self.adjacent)
        study, _ = self._rehearsed(rows(data, torch.tensor(split.train[: self.batch_size])))
        pairs = [list(pair) for pair in as_pairs(self.pairs)]
        config = self._config(data) | {"pairs": pairs, "adjacent": self.adjacent, "margin": self.margin}
        config |= {"train_rows": len(split.train), "test_rows": len(split.test)}
        return Experiment(
            "held-out-combinations",
            dict.fromkeys((HELD_OUT, CONTROL), study._run_arm),
            partial(summarise, [" ".join(map(str, pair)) for pair in pairs], self.margin, self._sign),
            seeds=self.seeds,
            first_seed=self.first_seed,
            config=config,
        )

    def _run_arm(self, cell: Cell) -> dict[str, Any]:
        data = as_batch(self.data, "data")
        split = split_by_pairs(self._tokens_in(data[0]), self.pairs, adjacent=self.adjacent, seed=cell.seed)
        training = rows(data, torch.tensor(split.train if cell.arm == HELD_OUT else split.control))
        x, y = rows(data, torch.tensor(split.scored))
        model = self._build(cell.seed)
        initial = checksum(list(model.state_dict().values()))
        batches = Batches(training, self.batch_size, cell.seed)
        history = self._train(cell, model, batches, self.steps, flag=self._holds_a_pair)
        cell.save_weights(model)
        output = self._predict(model, x, cell.device)
        parts = [(rows(output, at), rows(y, at)) if len(at) else None for at in self._rows_by_pair(x)]
        trained_on = set(map(tuple, self._tokens_in(training[0]).tolist()))
        return history | {
            "scores": [part and self._score(*part) for part in parts],
            "constants": [part and self._constant_score(*part) for part in parts],
            "scored_rows": [size(part) if part else 0 for part in parts],
            # The audit counts in the tensors that were used, and takes nothing from the split on trust.
            "training_rows": size(training),
            "training_rows_by_pair": [len(at) for at in self._rows_by_pair(training[0])],
            "overlap": sum(tuple(row) in trained_on for row in self._tokens_in(x).tolist()),
            "initial_weights": initial,
        }

    def _tokens_in(self, x: Any) -> Tensor:
        if self.tokens:
            x = self.tokens(x)
        elif isinstance(x, Mapping) and "input_ids" in x:
            x = x["input_ids"]
        found = tensors(x)
        if len(found) != 1 or found[0].ndim != 2 or found[0].is_floating_point():
            raise CompnetsError(
                "the pairs are looked for in one [rows, time] tensor of token ids. Pick it from the inputs "
                "with tokens=, as in tokens=lambda inputs: inputs[0]"
            )
        return found[0]

    def _rows_by_pair(self, x: Any) -> list[Tensor]:
        sequences = list(map(tuple, self._tokens_in(x).tolist()))
        return [
            torch.tensor([n for n, row in enumerate(sequences) if holds(row, pair, self.adjacent)])
            for pair in as_pairs(self.pairs)
        ]

    def _holds_a_pair(self, args: Any, kwargs: Any) -> bool | None:
        """Of a call that a user's loop makes. None if its tokens cannot be found."""
        for x in (args[0] if len(args) == 1 else args, kwargs):
            try:
                return any(map(len, self._rows_by_pair(x)))
            except USER_FAULTS:
                continue
        return None
