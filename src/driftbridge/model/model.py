"""`Model`: a process that takes and returns data in the user's own form."""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

from driftbridge import checks, store
from driftbridge.courses.bends import Bend
from driftbridge.courses.growth import Growth
from driftbridge.data.atlas import Atlas
from driftbridge.data.clock import Clock
from driftbridge.data.embedding import Embedding
from driftbridge.data.images import ImageFolder, Jittered
from driftbridge.data.labels import Labels
from driftbridge.data.schema import Schema, is_single, refill
from driftbridge.data.series import is_series, read_course
from driftbridge.data.snapshots import is_folder, times_of
from driftbridge.data.tables import Table, read
from driftbridge.errors import InputError, warn
from driftbridge.fields import Piecewise
from driftbridge.guidance import Given
from driftbridge.interpolants import Line, Pinned
from driftbridge.marginals import Labelled, Normal, Points
from driftbridge.model import annotation, fates, lineage
from driftbridge.model.fates import DRAWS, Rivals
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
    Bend, Growth, Atlas, Embedding,
)  # fmt: skip
"""The classes of a saved run. Their names and their constructors' arguments are its format."""


class Model:
    """A fitted flow, bridge or time course. Times may be numbers or labels such as "Day 3".

    Attributes:
        report: What was chosen and why, convergence, and the match at each observed time.
        times: The observed times; a flow has noise at 0 and the data at 1.
        process: The `Process`, on the features `schema.active`, in that order.
        bend: If paths are curved, the warp that takes the process's states to the model's between
            observed times.
        observed, made: Some rows of each snapshot and of the model, for pictures. Not saved.

    Methods that simulate take the options `method`, `steps`, `tol` and `noise` of `Process.paths`.
    """

    def __init__(
        self,
        process: Process,
        schema: Schema,
        report: Report,
        bend: Bend | None = None,
        grown: Growth | None = None,
        atlas: Atlas | None = None,
        observed: dict[float, Tensor] | None = None,
        made: dict[float, Tensor] | None = None,
    ) -> None:
        self.process, self.schema, self.report = process, schema, report
        self.bend, self.grown, self.atlas = bend, grown, atlas
        self.times, self.observed, self.made = process.times, observed or {}, made or {}

    @cached_property
    def rivals(self) -> "Rivals":
        """The noisier bridges that `fates` also consults."""
        return Rivals(self)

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
        context = self.schema.labels.bind(label)
        process, atlas = (
            self.process.given(context, guidance, interval),
            self.atlas and self.atlas.only(context),
        )
        return Model(process, self.schema, self.report, self.bend, self.grown, atlas)

    def population(self, n: int, generator: Generator, at: float | None = None) -> Process:
        """The process for n new rows at time `at`. With no label given, each row draws its own.

        Classes come as often as they did: in a bridge, between the shares of the nearest snapshots.
        """
        labels, process = self.schema.labels, self.process
        at = self.times[-1] if at is None else at
        if self.grown is not None:  # by then, rows have done only a share of their growing
            done = ((at - np.array(self.times[:-1])) / np.diff(self.times)).clip(0, 1).tolist()
            grown = zip(process.source, done, strict=True)
            sources = [Points(rows.x, rows.weights**share) for rows, share in grown]
            return Process(process.field, sources, process.report)
        if labels is None or _is_given(process):
            return process
        n = checks.count(n, "n", most=MOST_VALUES // 8)
        if labels.counts is None:
            source = process.sources[max(sum(t < at for t in self.times[:-1]) - 1, 0)]
            if not isinstance(source, Labelled):
                return process
            return process.given(source.context[resample(source.points.weights, n, generator)])
        counts = np.array(self.report.get("classes") or [labels.counts] * len(self.times))
        shares = [np.interp(at, self.times, each) for each in (counts / counts.sum(1)[:, None]).T]
        return process.given(resample(torch.tensor(shares), n, generator))

    def carry(self, process: Process, x: Tensor, times: Sequence[float], **options: Any) -> Tensor:
        """Paths `(time, row, *event)` of states under `process`, with the model's bend."""
        if self.bend is None:
            return process.paths(x, times, **options)
        states = process.paths(self.bend.undo(x, times[0]), times, **options)
        return torch.stack([x, *map(self.bend, states[1:], times[1:])])

    def sample(self, n: int, at: Any = None, *, seed: Seed = None, **options: Any) -> Any:
        """n new rows at time `at`, by default the last, in the form of the data that was fitted.

        A bridge starts them from the snapshot before `at`, so at the first time they are that
        snapshot's own rows. Frames also get each row's label.
        """
        generator, schema = as_generator(seed), self.schema
        at = self.moment(at, "at", self.times[-1])
        process = self.population(n, generator, at)
        states = process.sample(n, at, seed=generator, **options)
        if self.report.get("sigma") == 0 and 1 < (distinct := len(states.unique(dim=0))) < n:
            warn(f"With sigma = 0 a row has one path, so only {distinct:,} of these rows differ.")
        rows = schema.dress(schema.decode(states if self.bend is None else self.bend(states, at)))
        if (
            isinstance(rows, pd.DataFrame)
            and schema.columns
            and schema.labels
            and isinstance(piece := process.pieces[0], Given)
        ):
            rows = pd.concat([rows, pd.DataFrame(schema.labels.values(piece.context, n))], axis=1)
        if schema.embedding is None:
            return rows
        return schema.embedding.wrap(
            rows if schema.time is None else rows.assign(**{schema.time: at})
        )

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
            found = self.conditioned(table).likelihood(states, seed=generator, **options)
        strays = (np.abs(values - schema.constants.numpy()) > 1e-6 * np.abs(values)).any(1)
        scores = {
            "log_prob": np.where(strays, -np.inf, found.log_prob),
            "stderr": found.stderr.numpy(),
        }
        if schema.image:
            scores["bits_per_dim"] = found.bits_per_dimension.numpy()
        files = {name: table.beside[name] for name in ("file",) if name in table.beside}
        return table.without(places).assign(**files, **scores)

    def read(self, rows: Any) -> Table:
        """Rows in any form as a table. A folder of images is read at the model's size."""
        schema = self.schema
        if is_series(rows):
            table, _ = read_course(
                rows,
                schema.time,
                "rows",
                schema.columns if schema.kind == "frame" else None,
                strict=False,
            )
        elif not is_folder(rows) or schema.image is None:
            table = read(rows, "rows")
        else:
            return self._images(rows)
        return self.embedding().apply(table) if table.parts and not table.measured else table

    def embedding(self) -> Embedding:
        """How cells get the model's features; for a model of a table, by their genes' names."""
        if self.schema.embedding is None and self.schema.columns is None:
            raise InputError("This model's features have no names, so it cannot read an AnnData.")
        return self.schema.embedding or Embedding(
            self.schema.columns or [], genes=self.schema.columns
        )

    def _images(self, rows: Any) -> Table:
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
        values, stop = table.numbers(places), self.moment(stop, "stop", self.times[-1])
        starts, states, process = (
            self.starts(table, start),
            schema.encode(values),
            self.conditioned(table),
        )
        if start is None and (starts == stop).all():
            raise InputError(
                f"The rows would start at time {stop:g}, where they stop. Give their time as start."
            )
        for t in np.unique(starts):
            chosen = torch.from_numpy(starts == t)
            part = lineage.for_rows(process, chosen, len(states))
            moments = [float(t)] if t == stop else [float(t), stop]
            states[chosen] = self.carry(part, states[chosen], moments, seed=seed, **options)[-1]
        return self._like(
            rows, table, self._moved(table, places, schema.decode(states, values), stop)
        )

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
        moments, values = [self.moment(t, "time") for t in times], table.numbers(places)
        self.starts(table, moments[0])
        states = self.carry(
            self.conditioned(table), schema.encode(values), moments, seed=seed, **options
        )
        moved = zip(schema.decode(states, values), moments, strict=True)
        frames = [self._moved(table, places, at, t) for at, t in moved]
        if table.kind in ("array", "tensor"):
            each = [self._like(rows, table, frame) for frame in frames]
            return torch.stack(each) if table.kind == "tensor" else np.stack(each)
        joined = pd.concat(frames)
        if schema.time_place(table) is None:
            name = schema.time or "time"
            joined.insert(
                0, name if name not in joined else f"path {name}", np.repeat(moments, len(values))
            )
        if table.kind == "cells":  # whose names must differ
            stamps = np.repeat([f"@{t:g}" for t in moments], len(values))
            joined = joined.set_axis(joined.index.astype(str) + stamps)
        return self._like(rows, table, joined)

    def genes(self, rows: Any, names: Sequence[str] | None = None) -> Any:
        """Cells' coordinates mapped back to the named genes, or to all.

        Any result of the model will do. An AnnData gives one with the genes as X; others give a
        frame. If the model was fitted on counts, these are log(1 + normalised counts).
        """
        return annotation.genes(self, rows, names)

    def fates(
        self,
        rows: Any,
        start: Any = None,
        stop: Any = None,
        *,
        by: str | None = None,
        draws: int = DRAWS,
        stderr: bool = False,
        seed: Seed = None,
    ) -> pd.DataFrame:
        """For each row, seen or not, the chance that a descendant at `stop` has each value of `by`.

        Args:
            start: As for `transport`. Rows that are already past `stop` get NaN.
            stop: An observed time, by default the last.
            by: An annotation that the fit kept, such as "cell_type", or one that `rows` have at
                every observed time.
            draws: Paths from each row.
            stderr: Add each chance's standard error. It covers the finite number of paths and of
                annotated rows, and doubt about sigma unless that was given.
        """
        stop = self.moment(stop, "stop", self.times[-1])
        return fates.table(self, rows, start, stop, by, draws, stderr, seed, forward=True)

    def ancestors(
        self,
        rows: Any,
        start: Any = None,
        stop: Any = None,
        *,
        by: str | None = None,
        draws: int = DRAWS,
        stderr: bool = False,
        seed: Seed = None,
    ) -> pd.DataFrame:
        """As `fates`, for the ancestor at an earlier `stop`, by default the first time.

        Rows without a time column start by default at the last.
        """
        stop = self.moment(stop, "stop", self.times[0])
        return fates.table(self, rows, start, stop, by, draws, stderr, seed, forward=False)

    def transitions(
        self, start: Any = None, stop: Any = None, *, by: str | None = None, seed: Seed = None
    ) -> pd.DataFrame:
        """For each type at `start` (a row), the share of its descendants of each type at `stop`.

        Both are observed times, by default the first and last. An earlier `stop` gives ancestors.
        """
        start, stop = (
            self.moment(start, "start", self.times[0]),
            self.moment(stop, "stop", self.times[-1]),
        )
        return fates.transitions(self, start, stop, by, as_generator(seed))

    def growth(self, rows: Any, start: Any = None) -> Any:
        """Each row's growth rate per time unit; death is negative. `start` is as for `transport`.

        Without prior rates it is relative: the population as a whole keeps its size.
        """
        table = self.read(rows)
        rates = lineage.rates(self, table, start)
        if table.kind in ("frame", "cells"):
            return pd.Series(rates.numpy(), lineage.index_of(table), name="growth")
        return rates if table.kind == "tensor" else rates.numpy()

    def couplings(self, data: Any, *, seed: Seed = None) -> dict[tuple[Any, Any], Any]:
        """Sparse plans between the data's consecutive times, as CellRank's RealTimeKernel takes.

        The keys are pairs of the time column's own values. Each plan has the earlier rows down and
        the later ones across, in their order in `data`: an AnnData for cells, else a CSR matrix.
        """
        return lineage.couplings(self, self.read(data), as_generator(seed))

    def annotate(
        self,
        adata: Any,
        start: Any = None,
        *,
        by: str | None = None,
        copy: bool = False,
        seed: Seed = None,
    ) -> Any:
        """Add the coordinates, velocity, growth and fates `by` an annotation to an AnnData.

        It is changed in place, or with `copy`, a changed copy is returned. Keys start or end with
        "driftbridge". Cells without the time column need their `start`.
        """
        return annotation.annotate(self, adata, start, by, copy, seed)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the run to a folder, replacing any run there; `db.load` reads it back."""
        if _is_given(self.process):
            raise InputError("Save the model itself, and call given() after loading it.")
        content = {"process": self.process, "schema": self.schema, "report": dict(self.report)}
        parts = {"bend": self.bend, "grown": self.grown, "atlas": self.atlas}
        content |= {name: part for name, part in parts.items() if part is not None}
        store.save(Path(folder).expanduser(), content, SAVED)

    def conditioned(self, table: Table) -> Process:
        """The process for these rows: with the given label, or their own, or none."""
        names = self.schema.labels and self.schema.labels.columns
        if not self.schema.labels or not names or _is_given(self.process):
            return self.process
        if not self.schema.has(table, names[0]):
            return self.process
        side, _, _ = table.side(names[0] if len(names) == 1 else names, "label")
        return self.process.given(self.schema.labels.read(side))

    def moment(self, value: Any, name: str, default: float | None = None) -> float:
        """A time in any form as a number within the span."""
        return self.process.moment(
            default if value is None else self.schema.clock.read(value, name), name
        )

    def starts(self, table: Table, start: Any, default: int = 0) -> np.ndarray:
        """The time at which each row is: `start`, or its own, or else `times[default]`."""
        given = np.full(len(table.frame), self.moment(start, "start", self.times[default]))
        if self.schema.time is None or not self.schema.has(table, self.schema.time):
            return given
        side, _, _ = table.side(self.schema.time, "time")
        column = side.frame.iloc[:, 0]
        if start is not None and column.isna().all():
            return given
        times, clock, *_ = times_of(table, self.schema.time, self.schema.clock)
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

    def _like(self, rows: Any, table: Table, frame: pd.DataFrame) -> Any:
        """A frame of results as the kind of thing that `rows` was."""
        if table.kind in ("frame", "cells"):
            return self.embedding().wrap(frame) if table.kind == "cells" else frame
        values = frame.to_numpy(copy=True).reshape(len(frame), *table.event or ())
        return torch.from_numpy(values).to(rows.device) if isinstance(rows, Tensor) else values


def load(folder: str | os.PathLike[str]) -> Model:
    """Open a run that `Model.save` or `driftbridge fit` wrote. Nothing in it is executed."""
    return store.load(
        Path(folder).expanduser(),
        SAVED,
        lambda process, schema, report, **parts: Model(process, schema, Report(report), **parts),
    )


def _is_given(process: Process) -> bool:
    return isinstance(process.pieces[0], Given)
