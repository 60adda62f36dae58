"""`fit`: read the data, choose what was left open, solve each span, and chain."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Generator, Tensor

from driftbridge import checks, solvers
from driftbridge.data.snapshots import Snapshots, gather
from driftbridge.errors import InputError, warn
from driftbridge.marginals import Normal, Points
from driftbridge.model.model import Model
from driftbridge.model.report import SCORED, Report, notes_on, score_marginals
from driftbridge.numerics.linalg import centred, covariance
from driftbridge.numerics.random import Seed, as_generator, as_integer, subsample
from driftbridge.process import Process, chain
from driftbridge.references import Brownian

MOST_KEPT = 50_000
"""Rows of each snapshot that a bridge keeps for `sample` to start from."""

NOISE_SHARE = 0.25


def fit(
    data: Any,
    target: Any = None,
    *,
    time: Any = None,
    sigma: float | None = None,
    paired: bool = False,
    columns: Sequence[Any] | None = None,
    method: str | None = None,
    steps: int | None = None,
    seed: Seed = None,
) -> Model:
    """Fit a flow to one data set, a bridge between two, or bridges through a time course.

    Args:
        data: A CSV, TSV, npy or npz file, a data frame, an array or a tensor; a row is a sample.
        target: A second data set, at time 1; `data` is then at time 0.
        time: A column's name, or one time for each row.
        sigma: A bridge's noise, in data units per square root of a time unit. 0 is optimal
            transport. By default it is chosen from the data's spread, and reported.
        paired: Row i of each snapshot is known to have become row i of the next.
        columns: The features. By default, every numeric column that is not an index or an id.
        method: "neural" (the default), or "gaussian" for the closed-form bridge between
            Gaussians with the data's means and covariances.
        steps: Of training, for each span. By default they grow with the data.
        seed: Fixes the result. The report records the one used.
    """
    solve = BRIDGES[checks.choice(method or "neural", "method", BRIDGES)]
    seed = as_integer(seed)
    generator, snapshots = as_generator(seed), gather(data, target, time, columns)
    clouds, times = snapshots.clouds, snapshots.times
    chosen: dict[str, Any] = {"method": method or "neural", "seed": seed}
    if len(clouds) == 1:
        if sigma or paired or solve is not _neural:
            raise InputError(
                "sigma, paired and method belong to bridges. Give a target or a time column, "
                "or leave them out to fit a flow from noise."
            )
        process = solvers.flow(clouds[0], steps=steps, seed=generator)
    else:
        reason = "as given"
        if sigma is None:
            sigma, reason = default_sigma(snapshots)
        reference = Brownian(sigma)
        chosen |= {"sigma": reference.sigma, "sigma_reason": reason, "paired": bool(paired)}
        spans = zip(pairwise(clouds), pairwise(times), strict=True)
        process = chain(
            [solve(*ends, reference, span, paired, steps, generator) for ends, span in spans]
        )
    observed = {t: subsample(x, SCORED, generator) for t, x in zip(times, clouds, strict=True)}
    schema, marginals = snapshots.schema, score_marginals(process, observed, generator)
    report = Report(
        kind="flow" if len(clouds) == 1 else "bridge" if time is None else "time course",
        **chosen,
        times=times,
        clock=str(schema.clock),
        rows=[len(x) for x in clouds],
        features=len(schema.constants),
        columns=schema.columns,
        left_out=snapshots.left_out,
        spans=process.report.get("pieces", [process.report]),
        marginals=marginals,
        notes=notes_on(snapshots),
    )
    if poor := [f"{score['time']:g}" for score in marginals if not score["matched"]]:
        warn(
            f"The model does not match the data at time {', '.join(poor)}; see the report. "
            "Try more steps or, for a bridge, a larger sigma."
        )
    return Model(process, schema, report, observed)


def default_sigma(snapshots: Snapshots) -> tuple[float, str]:
    """Noise that moves a point by a quarter of a column's spread over a typical span."""
    clouds = snapshots.clouds
    spreads = torch.stack([centred(x - x[0]).square().mean(0) for x in clouds]).mean(0).sqrt()
    # The geometric mean, so that one column in large units does not drown the others in noise.
    typical = float(spreads[spreads > 0].log().mean().exp()) if spreads.any() else 0.0
    typical = max(typical, float(spreads.max()) / 100)
    gap = median(after - before for before, after in pairwise(snapshots.times))
    reason = "chosen: over a typical span it adds a quarter of a typical column's spread"
    return NOISE_SHARE * typical / gap**0.5, reason


def _neural(
    x0: Tensor,
    x1: Tensor,
    reference: Brownian,
    span: tuple[float, float],
    paired: bool,
    steps: int | None,
    generator: Generator,
) -> Process:
    process = solvers.neural(x0, x1, reference, span, paired=paired, steps=steps, seed=generator)
    return Process(process.field, Points(subsample(x0, MOST_KEPT, generator)), process.report)


def _gaussian(
    x0: Tensor,
    x1: Tensor,
    reference: Brownian,
    span: tuple[float, float],
    paired: bool,
    steps: int | None,
    generator: Generator,
) -> Process:
    if paired or steps is not None:
        raise InputError("method='gaussian' trains nothing, and takes neither paired nor steps.")
    try:
        source, target = (Normal(x.mean(0), covariance(x)) for x in (x0, x1))
    except InputError:
        raise InputError(
            "method='gaussian' needs more rows than columns at each time, and no column that is "
            "constant there or a mix of others. Leave out method."
        ) from None
    return solvers.gaussian(source, target, reference, span)


BRIDGES: dict[str, Callable[..., Process]] = {"neural": _neural, "gaussian": _gaussian}
