"""From a name, a presentation or a spec file to a space."""

import os
import re
import string
import tomllib
from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Any

from torch import Tensor

from compnets._support.errors import CompnetsError, require_count, unknown
from compnets._support.text_files import read_text
from compnets.agda.declarations import read_declaration
from compnets.algebra.presentations import MOST_GENERATORS, Presentation, read_equations, require_names
from compnets.algebra.words import Word, WordReader, inverse
from compnets.spaces.complex import Complex, Wedge
from compnets.spaces.covered import KleinBottle, ProjectivePlane, Torus, Tubular
from compnets.spaces.obstacles import Obstacle, Obstacles
from compnets.spaces.readers import Radii
from compnets.spaces.space import Space

Spec = str | os.PathLike[str] | Mapping[str, Any]

LARGEST_SPEC = 2**20
_LARGEST_TORUS = 16  # dimensions; it has a relation for each pair of them
_RADII = 1e-6, 1e6  # the least and the greatest
_THINNEST = 1e-3  # tube, as a share of its ring; below it float32 loses the tube
_NAMES = ("circle", "torus", "torus-N", "wedge", "wedge-N", "klein", "rp2", "genus-N")
_ALIASES = {
    "klein-bottle": "klein",
    "projective-plane": "rp2",
    "rp^2": "rp2",
    "rp²": "rp2",
    "circle": "torus1",
}
_SIZED = re.compile(r"(torus|t|wedge|genus)[-:^]?([0-9]{1,9})?|([0-9]{1,9})-torus")


def make_space(spec: Spec) -> Space:
    if isinstance(spec, Mapping):
        return from_table(spec)
    if isinstance(spec, str) and re.search(r"^\s*[<⟨]|\|", spec):
        return geometry_of(_parsed(spec))
    if not isinstance(spec, str | os.PathLike):
        raise CompnetsError(f"a spec is a name, a presentation or a file, not {type(spec).__name__}")
    if isinstance(spec, str) and (presentation := _named(spec)):
        return geometry_of(presentation)
    path = Path(spec)
    if isinstance(spec, str) and not (path.suffix or os.sep in spec or os.path.isfile(spec)):  # noqa: PTH113
        forms = "Or give a TOML or Agda file, or a presentation such as '<a, b | ab = ba>'."
        raise CompnetsError(f"{unknown('space', spec[:100], _NAMES)} {forms}")
    if path.suffix.lower() == ".agda":
        return geometry_of(read_declaration(path))
    text = read_text(path, LARGEST_SPEC)
    try:
        return from_table(tomllib.loads(text))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise CompnetsError(f"{path} is not valid TOML: {error}") from error
    except CompnetsError as error:
        raise CompnetsError(f"{path}: {error}") from error


def from_table(table: Mapping[str, Any], tracks: Tensor | None = None) -> Space:
    if "radii" in table:
        rest = {key: value for key, value in table.items() if key != "radii"}
        return with_radii(from_table(rest, tracks), table["radii"])
    if table.get("space") == "obstacles":
        _require_keys(table, "a spec of obstacles", ("space", "base", "obstacle"))
        listed = table["obstacle"]
        if not isinstance(listed, list | tuple) or not all(isinstance(each, Mapping) for each in listed):
            raise CompnetsError("each obstacle is a table that starts with [[obstacle]]")
        obstacles = [_obstacle(number, each) for number, each in enumerate(listed, 1)]
        return Obstacles(_point("base", table["base"]), obstacles, tracks)
    if "generators" in table:
        _require_keys({"relations": [], **table}, "a spec with generators", ("generators", "relations"))
        return geometry_of(_listed(table["generators"], table.get("relations", [])))
    key = next((key for key in ("presentation", "space") if isinstance(table.get(key), str)), None)
    if key is None:
        raise CompnetsError('a spec needs space = "NAME", presentation = "<...>" or generators = [...]')
    if not (presentation := _parsed(table[key]) if key == "presentation" else _named(table[key])):
        raise unknown("space", table[key], (*_NAMES, "obstacles"))
    _require_keys(table, f"a spec with {key}", (key,))
    return geometry_of(presentation)


def with_radii(space: Space, radii: Any) -> Space:
    """`radii` are the ring's, to the middle of the tube, and the tube's."""
    if not (isinstance(space, Tubular) and space.freedom == 2):
        raise CompnetsError(
            f"only the 2-torus and the Klein bottle have radii, and this is the {space.title}"
        )
    is_pair = isinstance(radii, list | tuple) and len(radii) == 2 and all(map(_is_number, radii))
    if not (is_pair and max(_RADII[0], _THINNEST * radii[0]) <= radii[1] < radii[0] <= _RADII[1]):
        raise CompnetsError(
            "radii are two numbers from 1e-6 to 1e6: the ring's, and then the tube's, which is smaller but "
            f"at least a thousandth of it. These are {radii!r}"
        )
    space.resize(Radii(*map(float, radii)))
    return space


def geometry_of(presentation: Presentation) -> Space:
    """A named space if these are its relations, up to rotating and inverting them. Else their complex."""
    count, given = len(presentation.generators), sorted(map(_standard, presentation.relators))

    def has(*relators: Word) -> bool:
        return given == sorted(map(_standard, relators))

    if has() and count > 1:
        return Wedge(presentation)
    if has(*_commutators(count)):
        return Torus(presentation)
    if count == 1 and has((1, 1)):
        return ProjectivePlane(presentation)
    for a, b in ((1, 2), (2, 1)) if count == 2 else ():
        if has((b, a, -b, a)):
            return KleinBottle(presentation, (a - 1, b - 1))
    if count % 2 == 0 and has(_handles(count // 2)):
        return Complex(presentation, f"surface of genus {count // 2}")
    return Complex(presentation)


def _named(text: str) -> Presentation | None:
    name = re.sub(r"[ _]", "-", text.strip().lower())
    name = _ALIASES.get(name, name)
    if name in ("klein", "rp2"):
        return Presentation.parse("<a, b | b a b^-1 = a^-1>" if name == "klein" else "<a | a^2>")
    if not (match := _SIZED.fullmatch(name)):
        return None
    kind, size = match[1] or "torus", int(match[2] or match[3] or 2)
    most = {"wedge": MOST_GENERATORS, "genus": MOST_GENERATORS // 2}.get(kind, _LARGEST_TORUS)
    require_count(f"the size of {text.strip()}", size, 1, most)
    count = 2 * size if kind == "genus" else size
    names = (
        string.ascii_lowercase[:count]
        if count <= len(string.ascii_lowercase)
        else [f"x{i}" for i in range(1, count + 1)]
    )
    relators = [] if kind == "wedge" else [_handles(size)] if kind == "genus" else _commutators(size)
    return Presentation(tuple(names), tuple(relators))


def _parsed(text: str) -> Presentation:
    try:
        return Presentation.parse(text)
    except CompnetsError as error:
        raise CompnetsError(f"in the presentation, {error}") from error


def _listed(generators: object, relations: object) -> Presentation:
    if not (isinstance(generators, list | tuple) and isinstance(relations, list | tuple)):
        raise CompnetsError('generators and relations are lists, such as ["a", "b"] and ["ab = ba"]')
    require_names(generators)
    equations = []
    for number, relation in enumerate(relations, 1):
        reader = WordReader(str(relation), generators)
        try:
            equations += read_equations(reader)
            if reader.peek():
                raise reader.fault(f"a relation cannot hold {reader.peek()!r} here")
        except CompnetsError as error:
            raise CompnetsError(f"in relation {number}, {error}") from error
    return Presentation.of(generators, equations)


def _commutators(count: int) -> list[Word]:
    return [(a, b, -a, -b) for a, b in combinations(range(1, count + 1), 2)]


def _handles(genus: int) -> Word:
    return tuple(x for a in range(1, 2 * genus, 2) for x in (a, a + 1, -a, -a - 1))


def _standard(relator: Word) -> Word:
    return min(each[i:] + each[:i] for each in (relator, inverse(relator)) for i in range(len(relator)))


def _obstacle(number: int, table: Mapping[str, Any]) -> Obstacle:
    title = f"obstacle {table.get('name', number)!r}"
    table = {"centre" if key == "center" and "centre" not in table else key: v for key, v in table.items()}
    _require_keys(table, title, ("name", "centre", "radius"))
    if not (_is_number(table["radius"]) and table["radius"] >= 1e-9):
        raise CompnetsError(
            f"the radius of {title} must be a number from 1e-9 to 1e12, not {table['radius']!r}"
        )
    return Obstacle(table["name"], _point(f"the centre of {title}", table["centre"]), float(table["radius"]))


def _point(what: str, value: Any) -> tuple[float, float]:
    if not (isinstance(value, list | tuple) and len(value) == 2 and all(map(_is_number, value))):
        raise CompnetsError(f"{what} must be two numbers [x, y] of at most 1e12, not {value!r}")
    return float(value[0]), float(value[1])


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= 1e12


def _require_keys(table: Mapping[str, Any], what: str, keys: tuple[str, ...]) -> None:
    if strangers := [key for key in table if key not in keys]:
        raise CompnetsError(f"in {what}: {unknown('key', str(strangers[0]), keys)}")
    if missing := [key for key in keys if key not in table]:
        raise CompnetsError(f"{what} has no {missing[0]!r}")
