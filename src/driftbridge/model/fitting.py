"""`fit`: read the data, choose what was left open, solve each span, and chain."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from torch import Generator, Tensor

from driftbridge import checks, solvers
from driftbridge.data.images import Jittered
from driftbridge.data.snapshots import Snapshots, gather
from driftbridge.errors import InputError, warn
from driftbridge.model.choosing import METHODS, Span, bridge
from driftbridge.model.model import Model
from driftbridge.model.report import SCORED, Report, arrivals, notes_on, score_marginals
from driftbridge.numerics.linalg import centred
from driftbridge.numerics.random import Seed, as_generator, as_integer, subsample
from driftbridge.process import Process, chain
from driftbridge.references import Brownian
from driftbridge.solvers.matching import NETWORKS

NOISE_SHARE, IMAGE_NOISE_SHARE = 0.25, 1.0
FLOW_OPTIONS = ("drop", "guided", "rule", "loss", "density")


def fit(
    data: Any,
    target: Any = None,
    *,
    time: Any = None,
    label: Any = None,
    sigma: float | None = None,
    paired: bool = False,
    columns: Sequence[Any] | None = None,
    method: str | None = None,
    network: str | None = None,
    size: int | None = None,
    steps: int | None = None,
    seed: Seed = None,
    **options: Any,
) -> Model:
    """Fit a flow to one data set, a bridge between two, or bridges through a time course.

    Args:
        data: A CSV, TSV, npy or npz file, a data frame, an array or a tensor; a row is a sample.
            Also a folder of images; a flow takes its subfolders as classes.
        target: A second data set, at time 1; `data` is then at time 0.
        time: A column's name, or one time for each row.
        label: What to condition on: a column, several, or one value or vector for each row (with
            a target, a tuple of two such). Text and up to 50 whole numbers are classes; other
            numbers are continuous.
        sigma: A bridge's noise, in data units per square root of a time unit. 0 is optimal
            transport. By default it is chosen from the data's spread, and reported.
        paired: Row i of each snapshot is known to have become row i of the next.
        columns: The features. By default, every numeric column that is not an index or an id.
        method: For a bridge, "mixture", "grid", "neural" or "gaussian"; by default it is chosen for
            each span, and the report says why. For a flow, "neural" by default, or "optimal",
            "reflow" or "meanflow", which need fewer steps.
        network: "mlp", "unet" or "transformer". By default a U-Net for images, else the MLP.
        size: For a folder, pixels on an image's longer side.
        steps: Of training, for each span. By default they grow with the data. Giving them
            asks for a network.
        seed: Fixes the result. The report records the one used.
        options: For a flow, `drop`, `guided`, `rule`, `loss` and `density`; see `solvers.flow`.
    """
    seed = as_integer(seed)
    generator, snapshots = as_generator(seed), gather(data, target, time, columns, label, size)
    clouds, times, schema = snapshots.clouds, snapshots.times, snapshots.schema
    contexts = snapshots.contexts
    for name in options:
        checks.choice(name, "An option", FLOW_OPTIONS)
    if network is not None:
        checks.choice(network, "network", NETWORKS if schema.image else NETWORKS[:1])
    if len(clouds) == 1:
        if sigma or paired:
            raise InputError(
                "sigma and paired belong to bridges. Give a target or a time column, or leave "
                "them out to fit a flow from noise."
            )
        if contexts is None and {"drop", "guided", "rule"} & set(options):
            raise InputError("drop, guided and rule need a label to condition on.")
        clouds = [Jittered(clouds[0], generator)] if schema.whole else clouds
        chosen: dict[str, Any] = {
            "method": checks.choice(method or "neural", "A flow's method", FLOWS)
        }
        process = FLOWS[chosen["method"]](
            clouds[0],
            context=contexts and contexts[0],
            network=network,
            steps=steps,
            seed=generator,
            **options,
        )
    else:
        if options:
            raise InputError(f"{checks.listing(options)} can only be given for a flow.")
        if method is not None:
            checks.choice(method, "A bridge's method", METHODS)
        sigma, reason = default_sigma(snapshots) if sigma is None else (sigma, "as given")
        reference, clouds = Brownian(sigma), [x.float() for x in clouds] if schema.image else clouds
        spans = [
            Span(
                clouds[k : k + 2],
                reference,
                span,
                contexts and contexts[k : k + 2],
                bool(paired),
                network,
                steps,
            )
            for k, span in enumerate(pairwise(times))
        ]
        process = chain([bridge(span, method, generator) for span in spans])
        used = dict.fromkeys(piece["solver"] for piece in process.report["pieces"])
        chosen = {
            "method": " and ".join(used),
            "sigma": reference.sigma,
            "sigma_reason": reason,
            "paired": bool(paired),
        }
        if contexts and schema.labels and schema.labels.classes:
            chosen["classes"] = [context.bincount().tolist() for context in contexts]
    scored = max(64, min(SCORED, 2**18 // len(schema.active)))
    some = [subsample(torch.arange(x.shape[0]), scored, generator) for x in clouds]
    observed = {t: x[rows] for t, x, rows in zip(times, clouds, some, strict=True)}
    known = contexts and {t: c[rows] for t, c, rows in zip(times, contexts, some, strict=True)}
    arrived = arrivals(process, observed, generator, scored, known or None)
    marginals, labels = score_marginals(observed, arrived), schema.labels
    report = Report(
        kind="flow" if len(clouds) == 1 else "bridge" if time is None else "time course",
        **chosen,
        seed=seed,
        times=times,
        clock=str(schema.clock),
        rows=[x.shape[0] for x in clouds],
        image=schema.image,
        labels=labels and (labels.classes or f"{labels.size} continuous"),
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
    return Model(process, schema, report, observed, {t: found[2] for t, found in arrived.items()})


def default_sigma(snapshots: Snapshots) -> tuple[float, str]:
    """Noise that moves a point by a quarter of a column's spread over a typical span."""
    clouds = snapshots.clouds
    spreads = torch.stack([centred(x - x[0]).square().mean(0) for x in clouds]).mean(0).sqrt()
    # The geometric mean, so that one column in large units does not drown the others in noise.
    typical = float(spreads[spreads > 0].log().mean().exp()) if spreads.any() else 0.0
    typical = max(typical, float(spreads.max()) / 100)
    gap = median(after - before for before, after in pairwise(snapshots.times))
    if snapshots.schema.image:
        reason = "chosen: over a typical span it adds the spread of a typical pixel"
        return IMAGE_NOISE_SHARE * float(spreads.square().mean() / gap) ** 0.5, reason
    reason = "chosen: over a typical span it adds a quarter of a typical column's spread"
    return NOISE_SHARE * typical / gap**0.5, reason


def _reflow(
    data: Any, *, context: Tensor | None, steps: int | None, seed: Generator, **options: Any
) -> Process:
    if options.get("guided") is not None:
        raise InputError("method='reflow' cannot learn guidance. Leave out guided.")
    first = solvers.flow(data, context=context, steps=steps, seed=seed, **options)
    return solvers.reflow(first, context=context, steps=steps, seed=seed)


FLOWS: dict[str, Callable[..., Process]] = {
    "neural": solvers.flow,
    "optimal": partial(solvers.flow, pairing="optimal"),
    "reflow": _reflow,
    "meanflow": solvers.meanflow,
}
