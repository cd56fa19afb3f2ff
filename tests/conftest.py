import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from compnets.cli.main import main


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """No test sees another's files, or the failures that it remembered."""
    monkeypatch.chdir(tmp_path)
    for name in ("COMPNETS_HOME", "COMPNETS_SEED", "COMPNETS_TRACEBACK"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cli(capsys):
    """Runs the command in this process."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert "Traceback" not in out + err
        return SimpleNamespace(status=status, out=out, err=err, text=" ".join((out + err).split()))

    return run


@pytest.fixture
def data():
    if not os.environ.get("COMPNETS_DATA"):
        pytest.skip("set COMPNETS_DATA to the folder of real data")
    return Path(os.environ["COMPNETS_DATA"])
