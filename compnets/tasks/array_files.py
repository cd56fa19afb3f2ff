"""CIFAR-10 and the HAPT inertial signals, read without unpickling anything."""

import os
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from compnets._support.errors import CompnetsError
from compnets._support.files import protect

Labelled = tuple[Tensor, Tensor]

_LARGEST = 2**31  # bytes, unpacked
_SIDE = 32
_PIXELS = _SIDE * _SIDE
_RECORD = 1 + 3 * _PIXELS  # a label, then three colours
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # ITU-R BT.601
_WINDOW, _STRIDE = 128, 64  # samples, as in UCI HAR


def read_cifar10(source: str | os.PathLike[str]) -> tuple[Labelled, Labelled]:
    """Training and test pairs of [count, 1024] greys from 0 to 255, and labels.

    `source` is the folder of the binary version, or an .npz with x_train, y_train, x_test and y_test.

    >>> import tempfile
    >>> x, y = np.zeros((2, 32, 32, 3), np.uint8), [3, 7]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(Path(folder, "cifar.npz"), x_train=x, y_train=y, x_test=x, y_test=y)
    ...     (greys, labels), test = read_cifar10(Path(folder, "cifar.npz"))
    >>> greys.shape, labels.tolist()
    (torch.Size([2, 1024]), [3, 7])
    """
    path = Path(source)
    if path.is_dir():
        return _binary(path, "data_batch_*.bin"), _binary(path, "test_batch.bin")
    x, y, test_x, test_y = _arrays(path, ("x_train", "y_train", "x_test", "y_test"))
    return _greys(path, x, y), _greys(path, test_x, test_y)


def read_hapt(file: str | os.PathLike[str]) -> tuple[Labelled, Labelled]:
    """Training and test pairs of [count, 128, 6] windows, at stride 64, and activities from 0 to 5.

    The .npz holds `signal`, `scale`, `test_subjects`, and `segments` with the columns experiment,
    subject, activity, start and stop.

    >>> import tempfile
    >>> arrays = {"signal": np.zeros((384, 6)), "scale": 1, "test_subjects": [2]}
    >>> segments = [[1, 1, 4, 0, 256], [2, 2, 1, 256, 384]]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(Path(folder, "hapt.npz"), segments=segments, **arrays)
    ...     (windows, activities), test = read_hapt(Path(folder, "hapt.npz"))
    >>> windows.shape, activities.tolist()
    (torch.Size([3, 128, 6]), [3, 3, 3])
    """
    path = Path(file)
    signal, scale, segments, held_out = _arrays(path, ("signal", "scale", "segments", "test_subjects"))
    if signal.shape[1:] != (6,) or segments.shape[1:] != (5,) or segments[:, 4].max(initial=0) > len(signal):
        raise CompnetsError(f"{path}: signal must be [samples, 6], and segments [count, 5] within it")
    values = torch.from_numpy((signal * scale).astype(np.float32))

    def windows(rows: NDArray[Any]) -> Labelled:
        found = [
            (values[start : start + _WINDOW], activity - 1)
            for _, _, activity, first, stop in rows.astype(int).tolist()
            for start in range(first, stop - _WINDOW + 1, _STRIDE)
        ]
        if not found:
            raise CompnetsError(f"{path} has no window of 128 samples for training, or none for testing")
        return torch.stack([window for window, _ in found]), torch.tensor([label for _, label in found])

    tested = np.isin(segments[:, 1], held_out)
    return windows(segments[~tested]), windows(segments[tested])


def _arrays(path: Path, names: Sequence[str]) -> list[NDArray[Any]]:
    protect(path)
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > _LARGEST:
                raise CompnetsError(f"{path} unpacks to more than the limit of 2 GB")
        with np.load(path, allow_pickle=False) as arrays:
            keys = {key.lower(): key for key in arrays}
            if missing := [name for name in names if name not in keys]:
                raise CompnetsError(f"{path} has no array {missing[0]!r}; it has {', '.join(arrays)}")
            return [arrays[keys[name]] for name in names]
    except OSError as error:
        raise CompnetsError(f"cannot read {path}: {error.strerror or error}") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError) as error:
        raise CompnetsError(
            f"{path} is not an .npz file of plain arrays; pickles are never opened"
        ) from error


def _binary(folder: Path, pattern: str) -> Labelled:
    files = sorted(folder.glob(pattern)) or sorted(folder.glob(f"*/{pattern}"))
    if not files:
        raise CompnetsError(f"{folder} has no {pattern}. Use CIFAR-10's binary version: Python's is a pickle")
    for file in files:
        protect(file)
        if (size := file.stat().st_size) % _RECORD or size > _LARGEST:
            raise CompnetsError(f"{file} is not whole records of {_RECORD:,} bytes, within 2 GB")
    records = np.concatenate([np.fromfile(file, np.uint8) for file in files]).reshape(-1, _RECORD)
    return _greys(folder, records[:, 1:], records[:, 0])


def _greys(path: Path, x: NDArray[Any], y: NDArray[Any]) -> Labelled:
    if x.shape[1:] == (_SIDE, _SIDE, 3):
        x = x.transpose(0, 3, 1, 2)
    if x.ndim < 2 or not len(x) or x[0].size not in (_PIXELS, 3 * _PIXELS) or y.size != len(x):
        raise CompnetsError(f"{path}: images of shape {list(x.shape)} with {y.size} labels are not CIFAR-10")
    planes = x.reshape(len(x), -1, _PIXELS).astype(np.float32)  # [count, colours, pixels]
    if x.dtype.kind == "f" and x.max() <= 1:
        planes *= 255
    if not (np.isin(y, range(10)).all() and 0 <= planes.min() <= planes.max() <= 255):
        raise CompnetsError(f"{path}: labels must be from 0 to 9, and pixels from 0 to 255")
    greys = planes[:, 0] if planes.shape[1] == 1 else _LUMA @ planes
    return torch.from_numpy(greys.round()).long(), torch.from_numpy(y.astype(np.int64).ravel())
