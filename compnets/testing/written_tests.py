"""Writing a failure out as a test file of its own."""

import os
import runpy
from pathlib import Path
from string import Template

import torch

from compnets._support.errors import USER_FAULTS, CompnetsError
from compnets._support.files import require_writable, write_atomically
from compnets._support.randomness import seeded
from compnets._support.tensors import serialise
from compnets.engine.counterexample.storage import Saved
from compnets.engine.results.result import Counterexample

_SIDES = {
    "causal": "f(x)[:, :cut], f(torch.cat([x[:, :cut], other[:, cut:]], dim=1))[:, :cut]",
    "composition": "f(x), torch.cat([f(x[:, :cut]), f(x[:, cut:])], dim=1)",
    "batch-independent": "torch.cat([f(x)[0::2], f(x)[1::2]]), torch.cat([f(x[0::2]), f(x[1::2])])",
}
_FROM_FILE = """\
    source = Path(__file__).parent / $file
    sys.path.insert(0, str(source.parent))
    made = runpy.run_path(str(source))[$name]
    model = made if isinstance(made, torch.nn.Module) else made()"""
_PLAIN = """\
# $title
import runpy
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file


def test_$law():
    torch.manual_seed(0)
$build
    saved = load_file(Path(__file__).parent / $data)
    x, other, cut = saved.pop("x/x"), saved.pop("other/x"), $cut
    model.load_state_dict({name.removeprefix("weights/"): saved[name] for name in saved}, strict=False)
    model.train($training)

    def f(x):
        torch.manual_seed($seed)
        return model(x.clone()).detach()

    left, right = $sides
    torch.testing.assert_close(left, right, rtol=0, atol=$tolerance)
"""
_REPLAYED = """\
# $title
from pathlib import Path

import compnets


def test_$law():
    compnets.replay(Path(__file__).parent / $data, ${subject}trusted=True).raise_for_failure()
"""


def write_test(path: Path, counterexample: Path, saved: Saved, found: Counterexample) -> None:
    """Write `path`, and its tensors beside it. The test is plain torch where that shows the failure."""
    if not (saved.target and saved.law_reference):
        raise CompnetsError("the subject or the law has no global name, by which a test could find it")
    data = path.with_suffix(".safetensors")
    fields = {
        "title": " ".join(f"{saved.subject} broke {saved.law}: {found.equation}".split()),
        "law": "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in saved.law),
        "data": repr(data.name),
        "subject": "",
    }
    if saved.target.startswith("script:"):  # which is never run because a file names it
        fields["subject"] = f"compnets.load({saved.target!r}, model={saved.model!r}), "
    if plain := _plain_fields(path, saved, found):
        write_atomically(data, serialise(saved.evidence.tensors, {}))
        write_atomically(path, Template(_PLAIN).substitute(fields | plain).encode())
        if _fails(path):
            return
    write_atomically(data, counterexample.read_bytes())
    write_atomically(path, Template(_REPLAYED).substitute(fields).encode())


def require_test_file(path: Path) -> None:
    require_writable(path)
    if path.suffix != ".py":
        raise CompnetsError(f"a test is a .py file, and {path} is not")
    for each in (path, path.with_suffix(".safetensors")):
        if each.exists():
            raise CompnetsError(f"{each} exists; name another file for the test")


def _plain_fields(path: Path, saved: Saved, found: Counterexample) -> dict[str, object] | None:
    file, _, name = (saved.target or "").rpartition(":")
    # Dropout draws other masks for other shapes, so in train mode a repaired model could still fail.
    comparable = found.mode == "eval" or found.part == "causal"
    usual = found.part in _SIDES and "due" not in found.equation and found.precision != "float64"
    if not (
        file.endswith(".py") and usual and comparable and found.error and saved.law_reference == saved.law
    ):
        return None
    if any(tensor.dtype == torch.complex128 for tensor in saved.evidence.tensors.values()):
        return None  # plain safetensors has no such type
    if saved.weights or found.warm_up or found.half or not saved.inputs or saved.law_options:
        return None
    place = Path(os.path.relpath(file, path.resolve().parent)).as_posix()
    return {
        "build": Template(_FROM_FILE).substitute(file=repr(place), name=repr(name)),
        "cut": found.cut,
        "training": found.mode == "train",
        "seed": int(saved.evidence.details["seed"]),
        "sides": _SIDES[found.part],
        "tolerance": f"{found.error / 8:.1e}",
    }


def _fails(path: Path) -> bool:
    try:
        with seeded(0):
            next(test for name, test in runpy.run_path(str(path)).items() if name.startswith("test_"))()
    except USER_FAULTS as error:
        return isinstance(error, AssertionError) and "not close" in str(error)
    return False
