"""A higher inductive type with one point, loops and 2-cells is a presentation, and the other way round."""

from pathlib import Path

from compnets._support.errors import CompnetsError
from compnets._support.files import write_atomically
from compnets._support.text_files import read_text
from compnets.agda.agda import OPTIONS, is_name
from compnets.agda.syntax import Data, Term, TermReader, Token, declarations, refusal
from compnets.algebra.presentations import Presentation, require_names
from compnets.algebra.words import Word, inverse

LARGEST_FILE = 2**20
_UNIVERSES = ("Type", "Type₀", "Type0", "Set", "Set₀", "Set0", "Type ℓ-zero", "Type lzero", "Set lzero")
_PATH_TYPES = ("≡", "Path", "PathP", "Square")
_PRELUDE = """\
open import Agda.Primitive.Cubical renaming (primINeg to ~_; primHComp to hcomp)
open import Agda.Builtin.Cubical.Path

private
  infixr 30 _∙_

  refl : {A : Set} {x : A} → x ≡ x
  refl {x = x} _ = x

  sym : {A : Set} {x y : A} → x ≡ y → y ≡ x
  sym p i = p (~ i)

  _∙_ : {A : Set} {x y z : A} → x ≡ y → y ≡ z → x ≡ z
  _∙_ {x = x} p q i = hcomp (λ { j (i = i0) → x ; j (i = i1) → q j }) (p i)
"""
_TAKEN = {"base", "refl", "sym", "hcomp", "Set", "Prop", "SSet", "I", "i0", "i1", "PathP", "Partial", "IsOne"}


def read_declaration(path: Path) -> Presentation:
    """The file's one data type with a path constructor, or among several the one named like the file."""
    text = read_text(path, LARGEST_FILE)
    try:
        every = list(declarations(text))
        higher = [data for data in every if any(t.text in _PATH_TYPES for c in data.constructors for t in c)]
        found = [data for data in higher if data.name.lower() == path.stem.lower()] or higher or every[:1]
        if not found:
            raise CompnetsError("line 1: there is no data declaration in the file")
        if len(found) > 1:
            raise refusal(
                found[1].header[0],
                "there are several higher inductive types, and none is named like the file",
            )
        return _Space(found[0]).presentation()
    except CompnetsError as error:
        raise CompnetsError(f"{path}, {error}") from error


def write_declaration(path: Path, presentation: Presentation) -> None:
    """A module that needs no library. If Agda would not take a generator's name, all are numbered."""
    module = path.stem
    if path.suffix != ".agda" or not is_name(module) or module in _TAKEN:
        raise CompnetsError(f"{path.name} cannot name an Agda module; use a name such as Space.agda")
    names = list(presentation.generators)
    if not all(
        is_name(n) and n not in (*_TAKEN, module) and not n.startswith(("cell", "prim")) for n in names
    ):
        names = [f"loop{number}" for number in range(1, len(names) + 1)]
    cells = [
        f"  cell{number} : {' ∙ '.join('sym ' * (x < 0) + names[abs(x) - 1] for x in relator)} ≡ refl"
        for number, relator in enumerate(presentation.relators, 1)
    ]
    head = [f"data {module} : Set where", f"  base : {module}", f"  {' '.join(names)} : base ≡ base"]
    write_atomically(
        path, "\n".join([OPTIONS, f"module {module} where", "", _PRELUDE, *head, *cells, ""]).encode()
    )


class _Space:
    def __init__(self, data: Data) -> None:
        self._data, self._at = data, data.header[0]
        self._point: str | None = None
        self._loops: list[str] = []
        self._equations: list[tuple[Word, Word]] = []

    def presentation(self) -> Presentation:
        header = [token.text for token in self._data.header]
        if header[2:3] != [":"] or header[-1] != "where" or " ".join(header[3:-1]) not in _UNIVERSES:
            raise self._refusal("write data NAME : Type where, with no parameters or indices")
        declared: set[str] = set()
        for tokens in self._data.constructors:
            self._at = tokens[0]
            colon = next((index for index, token in enumerate(tokens) if token.text == ":"), 0)
            if not colon or any(token.text in ("(", "{", "=") for token in tokens[:colon]):
                raise self._refusal("a constructor is written NAME : TYPE")
            kind = TermReader(tokens[colon + 1 :], tokens[colon]).whole()
            for name in tokens[:colon]:
                if name.text in declared:
                    raise self._refusal(f"{name.text[:40]} is declared twice")
                declared.add(name.text)
                self._add(name, kind)
        if not self._loops:
            raise refusal(
                self._data.header[0], f"{self._data.name[:40]} has no loop, so there is nothing to decode"
            )
        return self._so_far()

    def _add(self, name: Token, kind: Term) -> None:
        if kind == self._data.name:
            if self._point:
                raise self._refusal(f"{name.text[:40]} is a second point; only one is supported")
            self._point = name.text
        elif self._is_loop_type(kind):
            self._loops.append(name.text)
        else:
            self._equations.append(self._cell(kind))
        if self._loops:
            self._so_far()

    def _so_far(self) -> Presentation:
        try:
            require_names(self._loops)
            if len(self._equations) > 1000:
                raise CompnetsError("there are more 2-cells than the limit of 1,000")
            return Presentation.of(self._loops, self._equations)
        except CompnetsError as error:
            raise self._refusal(str(error)) from error

    def _ends(self, kind: Term) -> tuple[Term, Term] | None:
        """Of a type of paths in the space itself."""
        match kind:
            case ("≡", start, end):
                return start, end
            case ("$", "Path", space, start, end) | ("$", "PathP", ("λ", _, space), start, end) if (
                space == self._data.name
            ):
                return start, end
        return None

    def _is_loop_type(self, kind: Term) -> bool:
        return self._ends(kind) == (self._point, self._point)

    def _cell(self, kind: Term) -> tuple[Word, Word]:
        match kind:
            case ("≡", left, right):
                return self._path(left), self._path(right)
            case ("$", "Path", loops, left, right) if self._is_loop_type(loops):
                return self._path(left), self._path(right)
            case ("$", "Square", start, end, left, right):
                return self._path(start) + self._path(right), self._path(left) + self._path(end)
            case ("$", "PathP", ("λ", str(name), family), start, end) if sides := self._ends(family):
                first, last = (self._side(name, side) for side in sides)
                return self._path(start) + last, first + self._path(end)
        raise self._refusal("a constructor must be the point, a loop, an equation of paths or a square")

    def _path(self, term: Term) -> Word:
        match term:
            case str() if term in self._loops:
                return (self._loops.index(term) + 1,)
            case "refl":
                return ()
            case ("$", "sym", inner):
                return inverse(self._path(inner))
            case ("∙", *parts):
                return tuple(letter for part in parts for letter in self._path(part))
            case ("λ", str(name), body):
                return self._side(name, body)
        what = repr(term[:40]) if isinstance(term, str) else "this"
        raise self._refusal(f"{what} is not a path made of earlier loops, refl, sym and ∙")

    def _side(self, name: str, term: Term) -> Word:
        """The path that `term` traces as the interval variable `name` goes from 0 to 1."""
        match term:
            case str() if term == self._point:
                return ()
            case ("$", *head, at) if at in (name, ("$", "~", name)) and name != "_":
                word = self._path(head[0] if len(head) == 1 else ("$", *head))
                return word if at == name else inverse(word)
        raise self._refusal(f"a side must be the point, or a path at {name[:40]} or at ~ {name[:40]}")

    def _refusal(self, cause: str) -> CompnetsError:
        return refusal(self._at, cause)
