"""Each public name has an example in its docstring, and every example runs."""

import doctest
import inspect
from importlib import import_module

import pytest
import torch

from tests.manual import ROOT

PUBLIC = [
    "compnets",
    *(f"compnets.{name}" for name in ("protocols", "models", "tasks", "algebra", "strategies")),
]
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "compnets").rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("package", PUBLIC)
def test_each_public_name_has_an_example(package):
    module = import_module(package)
    named = {name: getattr(module, name) for name in module.__all__}
    documented = {
        name: each for name, each in named.items() if inspect.isclass(each) or inspect.isfunction(each)
    }
    assert [name for name, each in documented.items() if ">>> " not in (each.__doc__ or "")] == []


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_run(name):
    torch.manual_seed(0)
    outcome = doctest.testmod(import_module(name), optionflags=doctest.ELLIPSIS)
    assert outcome.attempted and not outcome.failed
