"""TF32 is off where we say so, and the user's own switches come back, whichever of torch's they used."""

import subprocess
import sys
from pathlib import Path

SETTINGS = """
import itertools, os, sys, traceback
import torch
from compnets._support.devices import uses_tf32, without_tf32

b = torch.backends
GETTERS = ["torch.get_float32_matmul_precision()", "b.cuda.matmul.allow_tf32", "b.cudnn.allow_tf32"]
SWITCHES = [
    "pass",
    "torch.set_float32_matmul_precision('high')",
    "torch.set_float32_matmul_precision('medium')",
    "b.cuda.matmul.allow_tf32 = True",
    "b.cudnn.allow_tf32 = False",
]
if hasattr(b, "fp32_precision"):  # from torch 2.9
    parts = ("", ".cuda.matmul", ".cudnn", ".cudnn.conv", ".cudnn.rnn", ".mkldnn.matmul", ".mkldnn.conv")
    GETTERS += [f"b{part}.fp32_precision" for part in parts]
    SWITCHES += [f"b{part}.fp32_precision = 'tf32'" for part in parts[:3]]
    SWITCHES += ["b.fp32_precision = 'ieee'", "b.cudnn.conv.fp32_precision = 'ieee'"]

def read():
    values = []
    for getter in GETTERS:
        try:
            values.append(eval(getter))
        except RuntimeError:  # torch's answer to a mix of the two kinds
            values.append("raises")
    return values

def attempt(first, second):
    exec(first + ";" + second)
    before = read()
    try:
        with without_tf32():
            assert read()[:3] == ["highest", False, False] and set(read()[3:]) <= {"ieee"}, read()
            assert not uses_tf32()
            with b.cudnn.flags(enabled=False):  # it reads the older switches
                pass
            exec(SWITCHES[1])
            assert uses_tf32()
            raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert read() == before, (before, read())
    if (first, second) == ("pass", "b.fp32_precision = 'tf32'"):  # what inherited still does
        b.fp32_precision = "ieee"
        assert b.cuda.matmul.fp32_precision == "ieee"

for pair in itertools.combinations_with_replacement(SWITCHES, 2):
    if not os.fork():
        try:
            attempt(*pair)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    if os.wait()[1]:
        sys.exit(str(pair))
"""


def test_tf32_is_turned_off_and_every_switch_is_put_back():
    """Each pair of switches in a process of its own."""
    subprocess.run([sys.executable, "-c", SETTINGS], cwd=Path(__file__).parents[2], check=True)
