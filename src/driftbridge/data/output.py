"""Results to files."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from driftbridge.data.text import write_text
from driftbridge.errors import InputError
from driftbridge.files import check_writable, replacing

DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": "\t"}


def check_output(path: Path) -> None:
    """Refuse, before the work is done, a path that `write` could not use."""
    if path.suffix.lower() not in (*DELIMITERS, ".npy", ".npz"):
        raise InputError(f"The output {path} must end in .csv, .tsv, .txt, .npy or .npz.")
    if path.is_dir():
        raise InputError(f"The output {path} is a folder. Give the name of a file.")
    check_writable(path.parent)


def write(result: Any, path: Path) -> None:
    """Write a frame, an array or a tensor. An npz file holds it as the array "x"."""
    suffix = path.suffix.lower()
    with replacing(path) as draft:
        if suffix in DELIMITERS:
            if not isinstance(result, pd.DataFrame):
                result = pd.DataFrame(np.asarray(result).reshape(len(result), -1))
            header = any(isinstance(name, str) for name in result.columns)
            write_text(result, draft, header=header, delimiter=DELIMITERS[suffix])
        else:
            with draft.open("wb") as handle:
                if suffix == ".npy":
                    np.save(handle, np.asarray(result), allow_pickle=False)
                else:
                    np.savez(handle, x=np.asarray(result))
