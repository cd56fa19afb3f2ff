"""Reading a group's name: `S3xS5`, `A4_x_Z5`, `<(0 1), (0 1 2)>` or the path of a Cayley table."""

import re
from pathlib import Path

import compnets.algebra.factors as _factors
from compnets._support.errors import CompnetsError
from compnets._support.number_cells import whole_number
from compnets._support.table_files import Line, read_rows
from compnets.algebra.factors import LARGEST_FACTOR, Factor, too_large

_LONGEST_NAME = 10_000
_LARGEST_DEGREE = 1000
_MOST_FACTORS = 16  # with more, even factors of two pass the limit on a group's order
_FORMS = (
    "Write Sn, An, Zn, Dn or Q8, a product such as S3xS5, permutations such as '<(0 1), "
    "(0 1 2)>', or a table's file"
)
# The least and the greatest n of each family.
_FAMILIES = {
    "S": (_factors.symmetric, 2, 7),
    "A": (_factors.alternating, 3, 7),
    "Z": (_factors.cyclic, 2, LARGEST_FACTOR),
    "C": (_factors.cyclic, 2, LARGEST_FACTOR),
    "D": (_factors.dihedral, 2, LARGEST_FACTOR // 2),
}


def is_table_file(text: str) -> bool:
    return text.lower().endswith((".csv", ".tsv", ".txt"))


def parse_factors(text: str) -> list[Factor]:
    if len(text) > _LONGEST_NAME:
        raise CompnetsError(f"a group's name may have at most {_LONGEST_NAME:,} characters")
    if is_table_file(text):
        return [_read_cayley_table(Path(text))]
    parts = re.split(r"[xX*\N{MULTIPLICATION SIGN}]", text)
    if len(parts) > _MOST_FACTORS:
        raise CompnetsError(f"a product may have at most {_MOST_FACTORS} factors")
    return [_factor(part.strip(" _"), text) for part in parts]


def _factor(text: str, whole: str) -> Factor:
    if "(" in text:
        return _permutations(text)
    match = re.fullmatch(r"([SAZCDQ])[_ ]?([0-9]{1,9})", text.upper())
    if not match or (match[1] == "Q" and match[2] != "8"):
        raise CompnetsError(f"unknown group {whole!r}. {_FORMS}")
    if match[1] == "Q":
        return _factors.quaternion()
    make, least, most = _FAMILIES[match[1]]
    if int(match[2]) > most:
        raise too_large(text)
    if int(match[2]) < least:
        raise CompnetsError(f"{text} is too small to track: {match[1]}n needs n of {least} or more")
    return make(int(match[2]))


def _permutations(text: str) -> Factor:
    """Generators parted by commas or semicolons, each a run of disjoint cycles."""
    generators = []
    for written in re.split(r"(?<=\))\s*[,;]\s*", text.removeprefix("<").removesuffix(">").strip()):
        if not re.fullmatch(r"(\([0-9, ]+\) *)+", written):
            raise CompnetsError(f"{written!r} is not a permutation in cycle notation, such as (0 1)(2 3)")
        cycles = [[int(n[:10]) for n in re.findall(r"[0-9]+", cycle)] for cycle in written.split(")")]
        points = [point for cycle in cycles for point in cycle]
        if not points or len(set(points)) < len(points) or max(points) >= _LARGEST_DEGREE:
            raise CompnetsError(
                f"the cycles of {written} must be disjoint, with points below {_LARGEST_DEGREE}"
            )
        generators.append(
            {a: b for cycle in cycles for a, b in zip(cycle, cycle[1:] + cycle[:1], strict=True)}
        )
    degree = 1 + max(point for moves in generators for point in moves)
    return _factors.from_permutations(
        text, [[moves.get(i, i) for i in range(degree)] for moves in generators]
    )


def _read_cayley_table(path: Path) -> Factor:
    """A bare square of the numbers 0 to n-1, or a table with names along its top and down its side."""

    def is_row(cells: list[str]) -> bool:
        return sum(map(bool, cells)) > 1

    lines = [line for line in read_rows(path, is_row, spaces=True).rows if is_row(line.cells)]
    if len(lines) > LARGEST_FACTOR + 1:
        raise too_large(str(path))
    if not lines:
        raise CompnetsError(f"{path} holds no Cayley table")
    top, width = lines[0].cells, len(lines[-1].cells)
    body = {cell for line in lines[1:] for cell in line.cells}
    if len(top) < width or top[0] in top[1:] or (top[0] not in body and whole_number(top[0]) is None):
        names = top[len(top) - width + 1 :]
        by_name = {line.cells[0]: Line(line.number, line.cells[1:]) for line in lines[1:]}
        if sorted(by_name) != sorted(names) or len(lines) != len(names) + 1:
            raise CompnetsError(
                f"{path}: the names down the side are not those along the top, on line {lines[0].number}"
            )
        lines = [by_name[name] for name in names]
    elif set(map(whole_number, top)) == set(range(len(top))):
        names = [str(number) for number in range(len(top))]
    elif top == [line.cells[0] for line in lines]:  # the identity's row and column serve as the headings
        names = top
    else:
        raise CompnetsError(
            f"{path}: put the elements' names along the top and down the side, or number them from 0"
        )
    return _factors.from_table(path.name, _numbered(path, lines, names))


def _numbered(path: Path, lines: list[Line], names: list[str]) -> list[list[int]]:
    def key(name: str) -> int | str:
        return name if (number := whole_number(name)) is None else number

    index = {key(name): position for position, name in enumerate(names)}
    for line in lines:
        if stranger := [cell for cell in line.cells if key(cell) not in index]:
            known = ", ".join(names[:6]) + (", ..." if len(names) > 6 else "")
            raise CompnetsError(
                f"{path}, line {line.number}: {stranger[0]!r} is not one of the elements {known}"
            )
    return [[index[key(cell)] for cell in line.cells] for line in lines]
