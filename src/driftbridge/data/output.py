"""Results to files, a batch at a time, so that their number does not bound the memory."""

import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from driftbridge.data.text import write_text
from driftbridge.errors import InputError
from driftbridge.files import check_writable, replacing

DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}
ARRAYS = (".npy", ".npz")


def check_output(path: Path) -> None:
    """Refuse, before the work is done, a path that `write` could not use."""
    if path.suffix.lower() not in (*DELIMITERS, *ARRAYS):
        raise InputError(f"The output {path} must end in .csv, .tsv, .txt, .npy or .npz.")
    if path.is_dir():
        raise InputError(f"The output {path} is a folder. Give the name of a file.")
    check_writable(path.parent)


def write(result: Any, path: Path) -> None:
    """Write a frame, an array or a tensor. An npz file holds it as the array "x"."""
    write_batches([result], len(result), path)


def write_batches(batches: Iterable[Any], rows: int, path: Path) -> None:
    """Write batches, which have `rows` rows in all, as one table or array."""
    suffix = path.suffix.lower()
    with replacing(path) as draft, draft.open("wb") as handle:
        if suffix == ".npy":
            _write_array(batches, rows, handle)
        elif suffix == ".npz":
            with (
                zipfile.ZipFile(handle, "w") as archive,
                archive.open("x.npy", "w", force_zip64=True) as member,
            ):
                _write_array(batches, rows, member)
        else:
            for index, batch in enumerate(batches):
                if not isinstance(batch, pd.DataFrame):
                    batch = pd.DataFrame(np.asarray(batch).reshape(len(batch), -1))
                header = not index and any(isinstance(name, str) for name in batch.columns)
                write_text(batch, handle, header=header, delimiter=DELIMITERS[suffix])


def _write_array(batches: Iterable[Any], rows: int, handle: IO[bytes]) -> None:
    for index, batch in enumerate(map(np.asarray, batches)):
        if not index:
            header = {
                "descr": batch.dtype.str,
                "fortran_order": False,
                "shape": (rows, *batch.shape[1:]),
            }
            np.lib.format.write_array_header_1_0(handle, header)
        handle.write(batch.tobytes())
