"""From Python 3.14 on, annotations are evaluated when a signature is asked for."""

import inspect
import sys
from types import SimpleNamespace

import pytest
import torch

import compnets
from compnets.subjects import modules

SOURCE = """
import torch

class Net(torch.nn.Linear):
    def forward(self, x: OnlyForTypeChecking) -> OnlyForTypeChecking:
        return super().forward(x)

def factory() -> OnlyForTypeChecking:
    return Net(4, 2)
"""


@pytest.fixture
def code(monkeypatch):
    """An older Python gets a stand-in for that behaviour."""
    names, real = {}, inspect.signature
    if sys.version_info >= (3, 14):
        exec(SOURCE, names)
        return SimpleNamespace(**names)

    def signature(function, *, annotation_format=None, **options):
        if "OnlyFor" in str(found := real(function, **options)) and annotation_format is None:
            raise NameError("name 'OnlyForTypeChecking' is not defined")
        return found

    monkeypatch.setattr(inspect, "signature", signature)
    monkeypatch.setattr(modules, "_UNEVALUATED", {"annotation_format": "string"}, raising=False)
    exec(f"from __future__ import annotations\n{SOURCE}", names)
    return SimpleNamespace(**names)


def test_a_name_that_is_imported_only_for_type_checking_is_never_needed(code):
    subject = compnets.Subject(code.factory, example=torch.randn(3, 4))
    compnets.check(subject, "deterministic", effort=0.02).raise_for_failure()
    assert list(modules.parameters_of(code.factory().forward)) == ["x"]
