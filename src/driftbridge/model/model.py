"""`Model`: a process that takes and returns data in the user's own form."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from driftbridge import store
from driftbridge.data.clock import Clock, read_times
from driftbridge.data.schema import Schema, is_single, refill
from driftbridge.data.tables import Table, read
from driftbridge.errors import InputError, warn
from driftbridge.fields import Piecewise
from driftbridge.interpolants import Line, Pinned
from driftbridge.marginals import Normal, Points
from driftbridge.model.report import Report
from driftbridge.nn import MLP
from driftbridge.numerics.random import Seed, as_generator
from driftbridge.potentials.gaussian import GaussianField
from driftbridge.preconditioning import Preconditioned
from driftbridge.process import Process
from driftbridge.references import Brownian

SAVED = (
    Process, Piecewise, Preconditioned, GaussianField, MLP, Pinned, Line, Brownian, Normal, Points,
    Schema, Clock,
)  # fmt: skip
"""The classes of a saved run. Their names and their constructors' arguments are its format."""


class Model:
    """A fitted flow, bridge or time course. Times may be numbers or labels such as "Day 3".

    Attributes:
        report: What was chosen and why, convergence, and the match at each observed time.
        times: The observed times; a flow has noise at 0 and the data at 1.
        process: The `Process`, on the features `schema.active`, in that order.
        observed: Some rows of each snapshot, for pictures. They are not saved.
    """

    def __init__(
        self,
        process: Process,
        schema: Schema,
        report: Report,
        observed: dict[float, Tensor] | None = None,
    ) -> None:
        self.process, self.schema, self.report = process, schema, report
        self.times, self.observed = process.times, observed or {}

    def __repr__(self) -> str:
        return (
            f"Model({self.report['kind']}, {self.report['features']} features, times={self.times})"
        )

    def sample(self, n: int, at: Any = None, *, steps: int | None = None, seed: Seed = None) -> Any:
        """n new rows at time `at`, by default the last, in the form of the data that was fitted.

        A bridge starts them from the snapshot before `at`, so at the first time they are that
        snapshot's own rows. `steps` overrides the number of time steps in a span.
        """
        states = self.process.sample(n, self.schema.clock.read(at, "at"), steps=steps, seed=seed)
        return self.schema.dress(self.schema.decode(states))

    def transport(
        self,
        rows: Any,
        start: Any = None,
        stop: Any = None,
        *,
        steps: int | None = None,
        seed: Seed = None,
    ) -> Any:
        """Carry rows, seen or not, from `start` to `stop`; an earlier `stop` runs backward.

        Args:
            rows: A file, frame, array or tensor. The result has the same form; columns that are
                not features, such as ids, come through unchanged, and a time column reads `stop`.
            start: By default each row's own time if the time column is there, else the first.
            stop: By default the last time.
        """
        table, schema, generator = read(rows, "rows"), self.schema, as_generator(seed)
        places = schema.locate(table)
        values, stop = table.numbers(places), self._moment(stop, "stop", self.times[-1])
        starts = self._starts(table, start)
        states = schema.encode(values)
        for t in np.unique(starts):
            chosen = torch.from_numpy(starts == t)
            states[chosen] = self.process.transport(
                states[chosen], t, stop, steps=steps, seed=generator
            )
        return _like(rows, table, self._moved(table, places, schema.decode(states, values), stop))

    def paths(
        self,
        rows: Any,
        times: Sequence[Any] | None = None,
        *,
        steps: int | None = None,
        seed: Seed = None,
    ) -> Any:
        """One path for each row, from `times[0]`, recorded at `times` (rising or falling).

        Arrays and tensors give `(time, row, *event)`. Frames and files give one frame: all rows
        at the first time, then all at the second, and so on, with a time column.
        """
        table, schema = read(rows, "rows"), self.schema
        places = schema.locate(table)
        if times is None:
            times = np.linspace(self.times[0], self.times[-1], 51).tolist()
        if np.ndim(times) != 1 or not len(times):
            raise InputError(
                f"times must be a list, starting with the rows' own time; got {times!r}."
            )
        moments, values = [self._moment(t, "time") for t in times], table.numbers(places)
        self._starts(table, moments[0])
        states = self.process.paths(schema.encode(values), moments, steps=steps, seed=seed)
        moved = zip(schema.decode(states, values), moments, strict=True)
        frames = [self._moved(table, places, at, t) for at, t in moved]
        if table.kind != "frame":
            each = [_like(rows, table, frame) for frame in frames]
            return torch.stack(each) if table.kind == "tensor" else np.stack(each)
        joined = pd.concat(frames)
        if schema.time_place(table) is None:
            name = schema.time or "time"
            joined.insert(
                0, name if name not in joined else f"path {name}", np.repeat(moments, len(values))
            )
        return joined

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the run to a folder, replacing any run there; `db.load` reads it back."""
        content = {"process": self.process, "schema": self.schema, "report": dict(self.report)}
        store.save(Path(folder), content, SAVED)

    def _moment(self, value: Any, name: str, default: float | None = None) -> float:
        return self.process.moment(
            default if value is None else self.schema.clock.read(value, name), name
        )

    def _starts(self, table: Table, start: Any) -> np.ndarray:
        """The time at which each row is."""
        given = np.full(len(table.frame), self._moment(start, "start", self.times[0]))
        place = self.schema.time_place(table)
        if place is None or (start is not None and table.frame.iloc[:, place].isna().all()):
            return given
        column = table.frame.iloc[:, place]
        times, clock = read_times(column, lambda row: table.where(row, place))
        own = self.schema.clock.adopt(times, clock, f"{table.name}, column {column.name!r},")
        if start is None:
            for t in np.unique(own):
                self.process.moment(t, f"{table.where(int(np.argmax(own == t)), place)}: the time")
            return own
        if differ := int((np.abs(own - given) > 1e-6 * (self.times[-1] - self.times[0])).sum()):
            warn(
                f"Column {column.name!r} puts {differ:,} of the rows at another time than "
                f"{given[0]:g}, where they were started as asked."
            )
        return given

    def _moved(self, table: Table, places: list[int], values: np.ndarray, t: float) -> pd.DataFrame:
        frame = refill(table, places, values)
        if (place := self.schema.time_place(table)) is not None:
            frame.isetitem(
                place, np.full(len(frame), t, np.float32 if is_single(table, [place]) else float)
            )
        return frame


def load(folder: str | os.PathLike[str]) -> Model:
    """Open a run that `Model.save` or `driftbridge fit` wrote. Nothing in it is executed."""
    return store.load(
        Path(folder), SAVED, lambda process, schema, report: Model(process, schema, Report(report))
    )


def _like(rows: Any, table: Table, frame: pd.DataFrame) -> Any:
    """A frame of results as the kind of thing that `rows` was."""
    if table.kind == "frame":
        return frame
    values = frame.to_numpy(copy=True).reshape(len(frame), *table.event or ())
    return torch.from_numpy(values).to(rows.device) if isinstance(rows, Tensor) else values
