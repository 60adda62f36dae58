"""The data of a fit, as snapshots: one cloud of points for each time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from driftbridge import checks
from driftbridge.data.clock import Clock, read_times
from driftbridge.data.schema import Schema, is_single
from driftbridge.data.tables import Table, read
from driftbridge.errors import InputError

MOST_TIMES = 500


@dataclass(frozen=True)
class Snapshots:
    """Clouds of states at rising times, the layout they came in, and the columns not used."""

    clouds: list[Tensor]
    times: list[float]
    schema: Schema
    left_out: dict[str, str]


def gather(data: Any, target: Any, time: Any, columns: Sequence[Any] | None) -> Snapshots:
    """One data set (at time 1), two (at 0 and 1), or one that `time` splits."""
    if target is not None and time is not None:
        raise InputError("Give either a target or a time column, not both.")
    table = read(data, "data")
    stamps, clock, skip = (None, Clock(), None) if time is None else _times(table, time)
    places, left_out = _features(table, columns, skip)
    names = [str(name) for name in table.frame.columns[places]] if table.named else None
    values = table.numbers(places)
    if stamps is not None:
        times, groups, counts = np.unique(stamps, return_inverse=True, return_counts=True)
        _check_course(table, times, counts)
        parts = np.split(values[np.argsort(groups, kind="stable")], counts.cumsum()[:-1])
    elif target is not None:
        times, parts = (
            np.array([0.0, 1.0]),
            [values, _matching(table, names, len(places), target, columns)],
        )
    else:
        times, parts = np.array([1.0]), [values]
    whole = table.event is not None and len(places) == table.frame.shape[1]
    active, constants = _arrange(parts)
    schema = Schema(
        kind=table.kind,
        columns=names,
        event=list(table.event or ()) if whole else [len(places)],
        single=is_single(table, places),
        active=torch.from_numpy(active),
        constants=torch.from_numpy(constants),
        time=None if skip is None else str(table.frame.columns[skip]),
        clock=clock,
    )
    return Snapshots([schema.encode(part) for part in parts], times.tolist(), schema, left_out)


def _times(table: Table, time: Any) -> tuple[np.ndarray, Clock, int | None]:
    """Each row's time, from a column, from another array of an npz file, or as given."""
    if isinstance(time, str | int) and time not in table.beside:
        (place,) = table.require([time])
        return *read_times(table.frame.iloc[:, place], lambda row: table.where(row, place)), place
    given = table.beside[time] if isinstance(time, str) else time
    given = given.detach().cpu().numpy() if isinstance(given, Tensor) else given
    if np.shape(given) not in ((len(table.frame),), (len(table.frame), 1)):
        raise InputError(
            f"time must name a column or hold one value for each of the {len(table.frame):,} rows "
            f"of {table.name}, but has shape {np.shape(given)}."
        )
    column = given if isinstance(given, pd.Series) else pd.Series(np.ravel(given))
    # As in fit(frame, time=frame["day"]): that column is the clock, not a feature.
    skip = table.find(column.name) if table.named and column.name is not None else None
    return *read_times(column, lambda row: f"time, row {row} (counting from 0),"), skip


def _check_course(table: Table, times: np.ndarray, counts: np.ndarray) -> None:
    if len(times) == 1:
        raise InputError(
            f"Every row of {table.name} has time {times[0]:g}; a time course needs two or more. "
            "Leave out the time to fit a flow to these rows."
        )
    if len(times) > MOST_TIMES or (len(times) > 10 and np.median(counts) < 2):
        raise InputError(
            f"{table.name} has {len(times):,} different times in {counts.sum():,} rows. A time "
            f"course needs many rows at each of at most {MOST_TIMES} times: round or bin them."
        )


def _features(
    table: Table, columns: Sequence[Any] | None, skip: int | None
) -> tuple[list[int], dict[str, str]]:
    if columns is None:
        places, left_out = table.features(skip)
        table.require(list(table.frame.columns[places]))  # refuses repeated names
        return places, left_out
    places = table.require([columns] if isinstance(columns, str) else list(columns))
    if not places or skip in places or len(set(places)) < len(places):
        raise InputError("columns must name each feature once, and not the time column.")
    return places, {}


def _matching(
    table: Table, names: list[str] | None, size: int, target: Any, columns: Sequence[Any] | None
) -> np.ndarray:
    """The target's features, in the order of the source's."""
    other = read(target, "target")
    places, _ = _features(other, columns, None)
    if names is not None and other.named:
        shared = other.require(names)
        if extra := [other.frame.columns[p] for p in places if p not in shared]:
            raise InputError(
                f"{other.name} has {checks.listing(extra)}, which {table.name} does not have as "
                "numbers. Remove the difference, or name the columns to use."
            )
        places = shared
    events = {found.event for found in (table, other) if len(found.event or ()) > 1}
    if len(places) != size or len(events) > 1:
        raise InputError(
            f"Rows of {table.name} have shape {table.event or (size,)}, but rows of {other.name} "
            f"have shape {other.event or (len(places),)}. Both need the same features."
        )
    return other.numbers(places)


def _arrange(parts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The columns that vary, and the values of those that do not.

    They are ordered by their contents, so that the same table gives the same model whatever its
    columns are called and however they are arranged.
    """
    low = np.min([part.min(0) for part in parts], axis=0)
    high = np.max([part.max(0) for part in parts], axis=0)
    varying = np.flatnonzero(low < high)
    glimpse = np.concatenate([part[:: max(1, len(part) // 64), varying] for part in parts])
    ranks = glimpse.argsort(0, kind="stable")  # the same in any units
    active = (
        varying[np.lexsort([high[varying], low[varying], *ranks])]
        if len(varying)
        else np.array([0])
    )
    return active, np.where(low < high, np.nan, low)
