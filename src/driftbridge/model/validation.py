"""`validate`: how well a time course predicts a snapshot that it has not seen."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

from driftbridge import checks
from driftbridge.data.clock import read_times
from driftbridge.data.tables import Table, read
from driftbridge.errors import InputError
from driftbridge.metrics import earth_mover, energy_distance
from driftbridge.model.fitting import fit
from driftbridge.numerics.plans import sinkhorn
from driftbridge.numerics.random import Seed, as_generator, as_integer, permutation, subsample

MODEL, FLOOR = "model", "sampling floor"
MEASURES = {"W1": earth_mover, "energy": energy_distance}


@dataclass(frozen=True)
class Validation:
    """`scores` has the `W1` and `energy` distances of each held-out time and method."""

    scores: pd.DataFrame

    @property
    def means(self) -> pd.DataFrame:
        """Over the held-out times, for each method."""
        return self.scores.groupby("method", sort=False)[list(MEASURES)].mean()

    @property
    def verdict(self) -> str:
        """Which baselines beat the model, if any."""
        means, losses = self.means.drop(FLOOR), []
        for measure in MEASURES:
            if better := list(means.index[means[measure] < means.at[MODEL, measure]]):
                losses.append(f"on {measure} to {' and '.join(better)}")
        if losses:
            return f"The model LOSES {', and '.join(losses)}."
        return "The model beats every baseline on both distances."

    def __str__(self) -> str:
        parts = []
        for measure in MEASURES:
            table = self.scores.pivot_table(measure, "method", "time", sort=False)
            table = table.rename(columns="{:g}".format).assign(mean=self.means[measure])
            parts.append(
                table.rename_axis(index=None, columns=measure).to_string(
                    float_format="{:.4g}".format
                )
            )
        heading = (
            "Distance to each snapshot when it is left out, in the data's units; less is better."
        )
        return "\n\n".join([heading, *parts, self.verdict])

    __repr__ = __str__


def validate(
    data: Any, *, time: Any, rows: int = 2000, seed: Seed = None, **options: Any
) -> Validation:
    """Leave out each inner time in turn, fit the rest afresh, and predict it from the time before.

    The baselines are that earlier snapshot unmoved, and straight lines to the next one, with rows
    paired at random or by exact transport. The floor is between two samples of the held-out rows,
    which are smaller than the others' if it has fewer than twice `rows`, and then too high.

    Args:
        data, time, options: As for `fit`.
        rows: The most of each snapshot to compare. Exact W1 takes cubic time.
    """
    table, seed = read(data), as_integer(seed)
    side = table.side(time, "time")[0]
    stamps = read_times(side.frame.iloc[:, 0], lambda row: side.where(row, 0))[0]
    times, rows = np.unique(stamps).tolist(), checks.count(rows, "rows", least=2, most=10_000)
    if len(times) < 3:
        raise InputError(
            f"{table.name} has {len(times)} time(s). Leaving one out takes at least three."
        )
    generator, scores = as_generator(seed), []
    for before, now, after in zip(times, times[1:], times[2:], strict=False):
        known = stamps != now
        given = {
            key: _rows_of(value, known)
            for key, value in (options | {"time": time}).items()
            if key in ("time", "label")
        }
        model = fit(_subset(table, known), seed=seed, **options | given)
        places = model.schema.locate(table)
        x0, held, x1 = (
            torch.tensor(_subset(table, stamps == t).numbers(places)) for t in (before, now, after)
        )
        start = np.flatnonzero(stamps == before)[permutation(len(x0), generator)[:rows].numpy()]
        bound = model
        if "label" in given and np.ndim(options["label"]) and len(options["label"]) == len(stamps):
            bound = model.given(np.asarray(options["label"])[start])
        moved = bound.transport(_subset(table, start), before, now, seed=seed)
        moved = (
            moved.iloc[:, places]
            if table.kind == "frame"
            else moved.reshape(len(start), -1)[:, places]
        )
        guesses = {MODEL: torch.tensor(np.asarray(moved, dtype=float))}
        guesses |= _baselines(x0, x1, (now - before) / (after - before), rows, generator)
        held = held[permutation(len(held), generator)]
        pairs = {name: (guess, held[:rows]) for name, guess in guesses.items()}
        half = max(min(len(held) // 2, rows), 1)
        for name, pair in (pairs | {FLOOR: (held[:half], held[-half:])}).items():
            scores.append(
                {"time": now, "method": name} | {key: f(*pair) for key, f in MEASURES.items()}
            )
    return Validation(pd.DataFrame(scores))


def _baselines(
    x0: Tensor, x1: Tensor, share: float, rows: int, generator: Generator
) -> dict[str, Tensor]:
    x0, x1 = (subsample(x, rows, generator) for x in (x0, x1))
    partners = torch.randint(len(x1), (len(x0),), generator=generator)
    i, j = sinkhorn(x0, x1, 0).pairs(seed=generator)
    return {
        "previous snapshot": x0,
        "random pairing": x0.lerp(x1[partners], share),
        "static transport": x0[i].lerp(x1[j], share),
    }


def _subset(table: Table, chosen: np.ndarray) -> Table:
    beside = {
        name: values[chosen]
        for name, values in table.beside.items()
        if values.shape[:1] == table.frame.shape[:1]
    }
    return replace(table, frame=table.frame.iloc[chosen], beside=beside)


def _rows_of(value: Any, chosen: np.ndarray) -> Any:
    """A column's name as it is, or the chosen ones of a value for each row."""
    if not np.ndim(value) or len(value) != len(chosen):
        return value
    return (
        value.iloc[chosen]
        if isinstance(value, pd.Series | pd.DataFrame)
        else np.asarray(value)[chosen]
    )
