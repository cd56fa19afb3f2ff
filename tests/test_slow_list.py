"""tests/slow.txt names tests by id, so a renamed one would return to the gate unnoticed."""

import re

from tests.conftest import SLOW
from tests.manual import ROOT


def test_each_line_names_a_test():
    named = {re.match(r"(.+?)::(\w+)", line).groups() for line in SLOW if line[:1] != "#"}
    assert not [(file, name) for file, name in named if f"def {name}(" not in (ROOT / file).read_text()]
