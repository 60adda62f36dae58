"""A time course that comes as one table for each time."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from driftbridge import checks
from driftbridge.data.cells import is_anndata
from driftbridge.data.clock import UNITS
from driftbridge.data.formats import SUFFIXES, WORKBOOKS, sheets
from driftbridge.data.tables import Table, read, split_path
from driftbridge.errors import InputError

COLUMN = "time"
_STAMP = re.compile(r"\d{4}-\d\d-\d\d|([a-z]*)[ _-]?(\d+(?:\.\d+)?)([a-z]*)", re.IGNORECASE)


def read_course(data: Any, time: Any, name: str = "data", strict: bool = True) -> tuple[Table, Any]:
    """The data as one table, and what `time` then is.

    Several tables are a dictionary by time, a list, a folder or the sheets of a workbook. Their
    `time` is a column of each, or a list of times, or by default is read from their names. Unless
    `strict`, tables that lack the column get it from their names too.
    """
    members = _members(data, time if strict else None)
    if members is None:
        return read(data, name), time
    tables = [read(member, f"table {k + 1}") for k, member in enumerate(members)]
    column = time if isinstance(time, str) and not strict else COLUMN
    if not strict and (isinstance(data, Mapping) or tables[0].find(column) is None):
        time = None
    if isinstance(data, Mapping) and time is not None:
        raise InputError("The dictionary's keys are the times, so leave out time.")
    if isinstance(time, str):
        return _stacked(tables, name, [time]), time
    if time is None and not isinstance(data, Mapping):
        if not all(isinstance(member, str | os.PathLike) for member in members):
            raise InputError("Give a time for each table, as in time=[0, 2, 7].")
        time = _times_in([_stem(member) for member in members])
    times = list(data if isinstance(data, Mapping) else np.ravel(np.asarray(time, dtype=object)))
    if len(times) != len(tables):
        raise InputError(f"There are {len(tables)} tables but {len(times)} times. Give one each.")
    table, stamps = _stacked(tables, name, []), pd.Series(times).repeat(list(map(len, tables)))
    frame = table.frame.drop(columns=[c for c in table.frame if str(c).lower() == column])
    frame.insert(frame.shape[1], column, stamps.to_numpy())
    if table.kind in ("array", "tensor"):
        return replace(table, beside={column: stamps.to_numpy()}), column
    return replace(table, frame=frame), column


def is_series(data: Any, time: Any = None) -> bool:
    """Whether `data` is several tables."""
    return _members(data, time) is not None


def _members(data: Any, time: Any) -> list[Any] | None:
    if isinstance(data, Mapping):
        return list(data.values()) or None
    if isinstance(data, list | tuple) and data:
        first = data[0]
        if isinstance(first, str | os.PathLike | pd.DataFrame) or is_anndata(first):
            return list(data)
        # Otherwise it is a list of rows, unless each would be alone at its time.
        listed = np.ndim(time) == 1 and len(pd.unique(pd.Series(list(time)))) == len(data)
        return list(data) if listed and np.ndim(first) > 0 else None
    if not isinstance(data, str | os.PathLike):
        return None
    path, chosen = split_path(os.fspath(data))
    if path.is_dir():
        shown = sorted(file for file in path.iterdir() if not file.name.startswith((".", "~$")))
        tables = [file for file in shown if file.suffix.lower() in SUFFIXES and file.suffix]
        return tables if len(tables) > max(1, len(shown) / 2) else None
    if path.suffix.lower() in WORKBOOKS and path.is_file() and chosen is None and time is None:
        names = sheets(path)
        if len(names) > 1 and all(_is_timed(_STAMP.fullmatch(name)) for name in names):
            return [f"{path}:{name}" for name in names]
    return None


def _stem(member: Any) -> str:
    path, chosen = split_path(os.fspath(member))
    return chosen if chosen and path.suffix.lower() in WORKBOOKS else path.stem


def _is_timed(stamp: re.Match[str] | None) -> bool:
    """Whether it is a date, or a number with a word for time."""
    if stamp is None or stamp[2] is None:
        return stamp is not None
    return bool({stamp[1].lower(), stamp[3].lower()} & {*UNITS, "t", "e", "time", "hpf", "dpf"})


def _times_in(names: Sequence[str]) -> list[str]:
    """The time in each name: the one number that differs, or the one such with a unit."""
    found = [list(_STAMP.finditer(name)) for name in names]
    for options in ([[s for s in each if _is_timed(s)] for each in found], found):
        if len({len(each) for each in options}) == 1:
            differing = [s for s in zip(*options, strict=True) if len({m[0] for m in s}) > 1]
            if len(differing) == 1:
                return [
                    m[0] if m[2] is None else m[2] + m[3] if m[3] else m[1] + m[2]
                    for m in differing[0]
                ]
    raise InputError(
        f"The names {checks.listing(names)} do not show one time each. Name the files like "
        "day3.csv, or give the times: time=[0, 2, 7] (--time 0,2,7)."
    )


def _stacked(tables: Sequence[Table], name: str, needed: Sequence[str]) -> Table:
    """End to end. Each row remembers its table and its place there, for errors to name."""
    first, frames, spare = tables[0], [], {}
    if len({(table.kind == "cells", table.named, table.event) for table in tables}) > 1:
        raise InputError(
            f"{checks.listing([table.name for table in tables])} must be of one kind and shape: "
            "all cells, all with a header, or all without."
        )
    for table in tables:
        table.require(needed)
        frame = table.frame.copy(deep=False)
        if table.kind == "frame":
            (own, reasons), wanted = table.features(), first.features()[0]
            first.require(list(frame.columns[own]))
            table.require(list(first.frame.columns[wanted]))
            for place in own:  # here, since each file has its own decimal mark
                if frame.dtypes.iloc[place].kind not in "iuf":
                    frame.isetitem(place, table.numbers([place])[:, 0])
        names = zip(frame.columns, first.find_all(list(frame.columns)), strict=True)
        frame.columns = [old if p is None else first.frame.columns[p] for old, p in names]
        if table.kind == "frame":
            spare |= dict(zip(frame.columns.delete(own), reasons.values(), strict=False))
        frames.append(frame)
    return replace(
        first,
        frame=pd.concat(frames),
        name=name,
        decimal=".",
        beside={},
        spare=spare,
        parts=[part for table in tables for part in table.parts],
        origins=np.repeat([table.name for table in tables], list(map(len, tables))),
    )
