"""A tracker's certificate as an Agda module."""

from pathlib import Path

import numpy as np

from compnets._support.errors import CompnetsError
from compnets._support.files import write_atomically
from compnets.agda.agda import OPTIONS, library, listed
from compnets.algebra.factors import Ints
from compnets.algebra.groups import Group

LARGEST_GROUP = 1000
MOST_WORK = 5_000_000  # elements squared, times letters: Agda looks each edge up in the relation
_MOST_POINTS = 40_000


def write_certificate(folder: Path, group: Group, transitions: Ints) -> Path:
    """Write `Tracker.agda`, beside the modules that it imports. A wrong table is written too."""
    degree = sum(factor.as_permutations.shape[1] for factor in group._factors)
    if (
        len(group) > LARGEST_GROUP
        or len(group) ** 2 * len(group.letters) > MOST_WORK
        or len(group) * degree > _MOST_POINTS
    ):
        raise CompnetsError(
            f"{group.name} is too large for Agda to check: the limits are {LARGEST_GROUP:,} elements, "
            f"{MOST_WORK:,} for elements squared times letters, "
            f"and {_MOST_POINTS:,} for elements times points moved"
        )
    permutations = _permutations(group)

    def block(rows: list[str]) -> str:
        return "".join(f"\n  {row} ∷" for row in rows) + "\n  []"

    text = f"""\
{OPTIONS}
-- A tracker of {" ".join(group.name.split())}, written by compnets. If Agda accepts it, `right` is proved.
module Tracker where

open import Prelude
open import Certificate

-- The group. Its product is composition, which Certificate defines; nothing here comes from the model.
identity : Permutation
identity = {listed(range(degree))}

letters meanings : List Permutation
letters ={block([listed(permutations[letter]) for letter in group.letters])}

-- What each label stands for.
meanings ={block([listed(row) for row in permutations])}

-- The model: for each label, the next one after each token.
table : List (List Nat)
table ={block([listed(row) for row in transitions.tolist()])}

-- The relation pairs each label with its meaning.
numbered : Nat → List Permutation → List Pair
numbered _ [] = []
numbered label (g ∷ rest) = (label , g) ∷ numbered (suc label) rest

open Checked identity letters meanings {group.identity} table (numbered 0 meanings)

accepted : valid ≡ true
accepted = refl

right : ∀ word → meaning (model word) ≡ product word
right = correct (subst True (sym accepted) tt)
"""
    for name in ("Prelude.agda", "Certificate.agda"):
        write_atomically(folder / name, (library() / name).read_bytes())
    write_atomically(folder / "Tracker.agda", text.encode())
    return folder / "Tracker.agda"


def _permutations(group: Group) -> list[list[int]]:
    """Each factor moves points of its own."""
    parts, first = [], 0
    for factor, elements in zip(
        group._factors, np.unravel_index(np.arange(len(group)), group._shape), strict=True
    ):
        parts.append(first + factor.as_permutations[elements].astype(int))
        first += parts[-1].shape[1]
    rows: list[list[int]] = np.concatenate(parts, axis=1).tolist()
    return rows
