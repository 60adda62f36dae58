"""`Model`: a process that takes and returns data in the user's own form."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

from driftbridge import checks, store
from driftbridge.data.clock import Clock, read_times
from driftbridge.data.images import ImageFolder, Jittered
from driftbridge.data.labels import Labels
from driftbridge.data.schema import Schema, is_single, refill
from driftbridge.data.snapshots import is_folder
from driftbridge.data.tables import Table, read
from driftbridge.errors import InputError, warn
from driftbridge.fields import Piecewise
from driftbridge.guidance import Given
from driftbridge.interpolants import Line, Pinned
from driftbridge.marginals import Labelled, Normal, Points
from driftbridge.model.report import Report
from driftbridge.nn import MLP, Transformer, UNet
from driftbridge.numerics.grids import Grid
from driftbridge.numerics.random import Seed, as_generator, resample
from driftbridge.potentials.gaussian import GaussianField
from driftbridge.potentials.grid import GridField, Spread
from driftbridge.potentials.mixture import MixtureField, MixturePotential
from driftbridge.preconditioning import Preconditioned
from driftbridge.process import MOST_VALUES, Process
from driftbridge.references import Brownian
from driftbridge.solvers.partners import Partner, Partnered

SAVED = (
    Process, Piecewise, Pinned, Line, Brownian, Normal, Points, Labelled, Schema, Clock, Labels,
    Preconditioned, MLP, UNet, Transformer, Partnered, Partner,
    GaussianField, MixtureField, MixturePotential, GridField, Spread, Grid,
)  # fmt: skip
"""The classes of a saved run. Their names and their constructors' arguments are its format."""


class Model:
    """A fitted flow, bridge or time course. Times may be numbers or labels such as "Day 3".

    Attributes:
        report: What was chosen and why, convergence, and the match at each observed time.
        times: The observed times; a flow has noise at 0 and the data at 1.
        process: The `Process`, on the features `schema.active`, in that order.
        observed, made: Some rows of each snapshot and of the model, for pictures. Not saved.

    Methods that simulate take the options `method`, `steps`, `tol` and `noise` of `Process.paths`.
    """

    def __init__(
        self,
        process: Process,
        schema: Schema,
        report: Report,
        observed: dict[float, Tensor] | None = None,
        made: dict[float, Tensor] | None = None,
    ) -> None:
        self.process, self.schema, self.report = process, schema, report
        self.times, self.observed, self.made = process.times, observed or {}, made or {}

    def __repr__(self) -> str:
        return (
            f"Model({self.report['kind']}, {self.report['features']} features, times={self.times})"
        )

    def given(self, label: Any, guidance: float = 1.0, interval: Any = None) -> "Model":
        """The model for one label, or for a list with one for each row.

        `guidance` above 1 makes rows more typical of the label, at all times or within `interval`.
        """
        if self.schema.labels is None:
            raise InputError("This model was fitted without labels. Fit it with label= (--label).")
        process = self.process.given(self.schema.labels.bind(label), guidance, interval)
        return Model(process, self.schema, self.report)

    def population(self, n: int, generator: Generator, at: float | None = None) -> Process:
        """The process for n new rows at time `at`. With no label given, each row draws its own.

        Classes come as often as they did: in a bridge, between the shares of the nearest snapshots.
        """
        labels, process = self.schema.labels, self.process
        if labels is None or _is_given(process):
            return process
        n, at = checks.count(n, "n", most=MOST_VALUES // 8), self.times[-1] if at is None else at
        if labels.counts is None:
            source = process.sources[max(sum(t < at for t in self.times[:-1]) - 1, 0)]
            if not isinstance(source, Labelled):
                return process
            return process.given(source.context[resample(source.points.weights, n, generator)])
        counts = np.array(self.report.get("classes") or [labels.counts] * len(self.times))
        shares = [np.interp(at, self.times, each) for each in (counts / counts.sum(1)[:, None]).T]
        return process.given(resample(torch.tensor(shares), n, generator))

    def sample(self, n: int, at: Any = None, *, seed: Seed = None, **options: Any) -> Any:
        """n new rows at time `at`, by default the last, in the form of the data that was fitted.

        A bridge starts them from the snapshot before `at`, so at the first time they are that
        snapshot's own rows. Frames also get each row's label.
        """
        generator, schema = as_generator(seed), self.schema
        at = self._moment(at, "at", self.times[-1])
        process = self.population(n, generator, at)
        states = process.sample(n, at, seed=generator, **options)
        if self.report.get("sigma") == 0 and 1 < (distinct := len(states.unique(dim=0))) < n:
            warn(f"With sigma = 0 a row has one path, so only {distinct:,} of these rows differ.")
        rows = schema.dress(schema.decode(states))
        if (
            schema.kind == "frame"
            and schema.columns
            and schema.labels
            and isinstance(piece := process.pieces[0], Given)
        ):
            rows = pd.concat([rows, pd.DataFrame(schema.labels.values(piece.context, n))], axis=1)
        return rows

    def log_prob(self, rows: Any, **options: Any) -> Any:
        """The log-density of each row under a flow, in nats and in the data's units."""
        scores = self.likelihood(rows, **options)["log_prob"]
        if isinstance(rows, Tensor):
            return torch.tensor(scores.to_numpy(), device=rows.device)
        return scores if isinstance(rows, pd.DataFrame) else scores.to_numpy(copy=True)

    def likelihood(self, rows: Any, *, seed: Seed = None, **options: Any) -> pd.DataFrame:
        """The rows' other columns, with `log_prob` and its `stderr`; for images, `bits_per_dim`.

        It is conditional on the given label, or else on the rows' own if they have them. Columns
        that were constant take no part, except that another value there has no density at all.
        `probes=` is as for `Process.likelihood`.
        """
        table, schema, generator = self.read(rows), self.schema, as_generator(seed)
        places = schema.locate(table)
        values = table.numbers(places)
        states = schema.encode(values)
        if schema.whole:
            states = Jittered(states, generator)[torch.arange(len(states))]
        with torch.no_grad():
            found = self._conditioned(table).likelihood(states, seed=generator, **options)
        strays = (np.abs(values - schema.constants.numpy()) > 1e-6 * np.abs(values)).any(1)
        scores = {
            "log_prob": np.where(strays, -np.inf, found.log_prob),
            "stderr": found.stderr.numpy(),
        }
        if schema.image:
            scores["bits_per_dim"] = found.bits_per_dimension.numpy()
        frame = table.frame.iloc[:, sorted(set(range(table.frame.shape[1])) - set(places))]
        frame = frame.assign(
            **{name: table.beside[name] for name in ("file",) if name in table.beside}, **scores
        )
        return frame.reset_index(drop=True) if table.from_text else frame

    def read(self, rows: Any) -> Table:
        """Rows in any form as a table. A folder of images is read at the model's size."""
        if not is_folder(rows) or self.schema.image is None:
            return read(rows, "rows")
        folder = ImageFolder(Path(rows).expanduser(), shape=self.schema.image)
        values = self.schema.decode(folder[torch.arange(len(folder))])
        table = read(values.reshape(-1, *self.schema.event).astype(np.float32), str(rows))
        table.beside = {"file": np.array([name.as_posix() for name in folder.names])}
        if folder.labels and self.schema.labels and self.schema.labels.columns:
            table.beside[self.schema.labels.columns[0]] = np.array(folder.labels)
        return table

    def transport(
        self, rows: Any, start: Any = None, stop: Any = None, *, seed: Seed = None, **options: Any
    ) -> Any:
        """Carry rows, seen or not, from `start` to `stop`; an earlier `stop` runs backward.

        Args:
            rows: A file, frame, array or tensor. The result has the same form; columns that are
                not features, such as ids, come through unchanged, and a time column reads `stop`.
            start: By default each row's own time if the time column is there, else the first.
            stop: By default the last time.
        """
        table, schema = self.read(rows), self.schema
        places = schema.locate(table)
        values, stop = table.numbers(places), self._moment(stop, "stop", self.times[-1])
        starts, states, process = (
            self._starts(table, start),
            schema.encode(values),
            self._conditioned(table),
        )
        if start is None and (starts == stop).all():
            raise InputError(
                f"The rows would start at time {stop:g}, where they stop. Give their time as start."
            )
        for t in np.unique(starts):
            chosen = torch.from_numpy(starts == t)
            piece, part = process.pieces[0], process
            if isinstance(piece, Given) and len(piece.context) == len(states):
                part = process.given(piece.context[chosen], piece.guidance, piece.interval)
            states[chosen] = part.transport(states[chosen], t, stop, seed=seed, **options)
        return _like(rows, table, self._moved(table, places, schema.decode(states, values), stop))

    def paths(
        self,
        rows: Any,
        times: Sequence[Any] | None = None,
        *,
        seed: Seed = None,
        **options: Any,
    ) -> Any:
        """One path for each row, from `times[0]`, recorded at `times` (rising or falling).

        Arrays and tensors give `(time, row, *event)`. Frames and files give one frame: all rows
        at the first time, then all at the second, and so on, with a time column.
        """
        table, schema = self.read(rows), self.schema
        places = schema.locate(table)
        if times is None:
            times = np.linspace(self.times[0], self.times[-1], 51).tolist()
        if np.ndim(times) != 1 or not len(times):
            raise InputError(
                f"times must be a list, starting with the rows' own time; got {times!r}."
            )
        moments, values = [self._moment(t, "time") for t in times], table.numbers(places)
        self._starts(table, moments[0])
        states = self._conditioned(table).paths(
            schema.encode(values), moments, seed=seed, **options
        )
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
        if _is_given(self.process):
            raise InputError("Save the model itself, and call given() after loading it.")
        content = {"process": self.process, "schema": self.schema, "report": dict(self.report)}
        store.save(Path(folder).expanduser(), content, SAVED)

    def _conditioned(self, table: Table) -> Process:
        """The process for these rows: with the given label, or their own, or none."""
        names = self.schema.labels and self.schema.labels.columns
        if not self.schema.labels or not names or _is_given(self.process):
            return self.process
        if not self.schema.has(table, names[0]):
            return self.process
        side, _, _ = table.side(names[0] if len(names) == 1 else names, "label")
        return self.process.given(self.schema.labels.read(side))

    def _moment(self, value: Any, name: str, default: float | None = None) -> float:
        return self.process.moment(
            default if value is None else self.schema.clock.read(value, name), name
        )

    def _starts(self, table: Table, start: Any) -> np.ndarray:
        """The time at which each row is."""
        given = np.full(len(table.frame), self._moment(start, "start", self.times[0]))
        if self.schema.time is None or not self.schema.has(table, self.schema.time):
            return given
        side, _, _ = table.side(self.schema.time, "time")
        column = side.frame.iloc[:, 0]
        if start is not None and column.isna().all():
            return given
        times, clock = read_times(column, lambda row: side.where(row, 0), self.schema.clock)
        own = self.schema.clock.adopt(times, clock, f"{table.name}, column {column.name!r},")
        if start is None:
            for t in np.unique(own):
                self.process.moment(t, f"{side.where(int(np.argmax(own == t)), 0)}: the time")
            return own
        if differ := int((np.abs(own - given) > 1e-6 * (self.times[-1] - self.times[0])).sum()):
            warn(
                f"Column {self.schema.time!r} puts {differ:,} of the rows at another time than "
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
        Path(folder).expanduser(),
        SAVED,
        lambda process, schema, report: Model(process, schema, Report(report)),
    )


def _is_given(process: Process) -> bool:
    return isinstance(process.pieces[0], Given)


def _like(rows: Any, table: Table, frame: pd.DataFrame) -> Any:
    """A frame of results as the kind of thing that `rows` was."""
    if table.kind == "frame":
        return frame
    values = frame.to_numpy(copy=True).reshape(len(frame), *table.event or ())
    return torch.from_numpy(values).to(rows.device) if isinstance(rows, Tensor) else values
