"""Finding real data, which is never part of the project."""

import os
from pathlib import Path


def real_file(*names: str) -> Path | None:
    """The first of these in the folder `COMPNETS_DATA`, if there is one."""
    folder = os.environ.get("COMPNETS_DATA")
    return next((path for name in names if folder and (path := Path(folder, name)).exists()), None)
