"""Flows and bridges that are learned by matching, and so carry rows they have never seen."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor, nn

from driftbridge import checks
from driftbridge.couplings import Coupling, Pairs
from driftbridge.errors import InputError
from driftbridge.interpolants import Interpolant, Line, Pinned
from driftbridge.losses import examples, squared_errors
from driftbridge.marginals import Normal, Points, as_cloud
from driftbridge.nn import MLP
from driftbridge.numerics.linalg import centred
from driftbridge.numerics.pursuit import MOST_ROWS, odd_directions
from driftbridge.numerics.random import Seed, as_generator, borrowed_global_state, subsample
from driftbridge.numerics.tensors import same_event
from driftbridge.numerics.train import MOST_STEPS, budget, train
from driftbridge.preconditioning import Preconditioned, column_scales
from driftbridge.predictors import Examples, Predictor
from driftbridge.process import Process
from driftbridge.references import Reference
from driftbridge.solvers.closed_form import bridge_plan, plan_report

MOST_PLANNED = 30_000
"""A plan takes quadratic time, so a larger cloud is subsampled to this many points."""

BATCH = 512
RATE = 1e-2
LEAST_HELD, MOST_HELD = 4, 1024
CHECKED = 4096
"""Examples in the held-out check: each held-out pair comes at several times."""


def flow(
    data: Any,
    source: Normal | None = None,
    *,
    network: nn.Module | None = None,
    steps: int | None = None,
    seed: Seed = None,
) -> Process:
    """Flow matching: a velocity that carries Gaussian noise at time 0 to the data at time 1.

    Args:
        data: `(n, *event)`, or weighted `Points`.
        source: By default it has the data's mean, and follows the scale of its columns.
        network: Replaces the default `MLP`. It is given flat, standardised rows and times.
        steps: Of training. By default they grow with the data.
        seed: Fixes the result.
    """
    target = as_cloud(data, "data")
    x, generator = target.x, as_generator(seed, target.x.device)
    if source is None:
        mean = x.mean(0, dtype=torch.float64).to(x.dtype)
        source = Normal(mean, column_scales(centred(x).square().mean(0)).square().view(mean.shape))
    same_event(source.mean[None], x)
    coupling = Coupling.of_rows(source, target, generator)
    field, report = _match(coupling, Line(), ["velocity"], network, steps, generator)
    return Process(field, source, {"solver": "flow", "training": report})


def neural(
    x0: Any,
    x1: Any,
    reference: Reference,
    times: Any = (0, 1),
    *,
    paired: bool = False,
    network: nn.Module | None = None,
    steps: int | None = None,
    seed: Seed = None,
) -> Process:
    """Bridge matching in both directions, on pairs from the plan between the whole clouds.

    The plan is the bridge's own law of its ends, so one regression gives the bridge, and no
    minibatch biases it. With σ = 0 the pairs are exact transport and the result is a flow.

    Args:
        x0, x1: `(n, *event)` and `(m, *event)`, or weighted `Points`.
        reference: Any linear reference.
        times: Of x0 and of x1.
        paired: Row i of x0 is known to have become row i of x1, so no plan is solved.
        network, steps, seed: As for `flow`. With noise the network has two heads, the drift and
            the backward drift.
    """
    source, target, interpolant = as_cloud(x0, "x0"), as_cloud(x1, "x1"), Pinned(reference, times)
    same_event(source.x, target.x)
    if steps is not None:
        checks.count(steps, "steps", most=MOST_STEPS)
    generator, report = as_generator(seed, source.x.device), dict[str, Any](solver="neural")
    alike = [bool((cloud.x == cloud.x[0]).all()) for cloud in (source, target)]
    if not reference.sigma and alike[0] != alike[1]:
        raise InputError(
            "One side is a single point and the other is not. Paths without noise cannot split "
            "or merge: use a sigma above 0."
        )
    if paired:
        coupling = Coupling.of_rows(Pairs(source.x, target.x).x0, target, generator)
    else:
        first, last = (_at_most(cloud, MOST_PLANNED, generator) for cloud in (source, target))
        plan = bridge_plan(first, last, interpolant, tol=1e-3)
        coupling, report["plan"] = (
            Coupling.of_plan(first.x, last.x, plan, generator),
            plan_report(plan),
        )
    heads = ["drift", "backward_drift"] if reference.sigma else ["velocity"]
    field, report["training"] = _match(coupling, interpolant, heads, network, steps, generator)
    return Process(field, source, report)


def _at_most(cloud: Points, most: int, generator: Generator) -> Points:
    return cloud if len(cloud.x) <= most else Points(cloud.sample(most, generator))


@torch.inference_mode(False)
def _match(
    coupling: Coupling,
    interpolant: Interpolant,
    heads: Sequence[str],
    network: nn.Module | None,
    steps: int | None,
    generator: Generator,
) -> tuple[Predictor, dict[str, Any]]:
    """Train a predictor on a coupling, with about a tenth of its points held out."""
    clouds = [x for x in (coupling.source, coupling.target) if isinstance(x, Tensor)]
    sizes, features = [len(x) for x in clouds], coupling.target[0].numel()
    room = max(2048, 2**23 // features)
    index = subsample(torch.arange(len(coupling), device=generator.device), room, generator)
    scouts = [subsample(x, min(room, (len(x) + 1) // 2), generator) for x in clouds]
    count = min(max(min(sizes) // 10, min(min(sizes) // 6, 16)), MOST_HELD)
    parts = coupling.split(count, generator) if count >= LEAST_HELD else None
    with borrowed_global_state(generator):
        own = network is None
        if network is None:
            width = 128 if features <= 32 else 256 if features <= 512 else 512
            network = MLP(features, len(heads), width).to(generator.device)
        pairs = coupling.take(index, generator)
        field = Preconditioned.around(network, interpolant, heads, pairs, scouts)
        if own and isinstance(network, MLP):
            network.aim(_odd_directions(field, pairs, min(sizes)))
        batches = _batches(field, parts[0] if parts else coupling, generator)
        held_out = None
        if parts:
            index = torch.arange(count, device=generator.device).repeat_interleave(CHECKED // count)
            checked = examples(field, parts[1].take(index, generator), generator, share=False)
            held_out = partial(field.calibrate, checked, count)
        training = train(
            field,
            lambda: squared_errors(field, next(batches)).mean(),
            budget(max(sizes)) if steps is None else steps,
            held_out=held_out,
            learning_rate=RATE * 128 / network.width if isinstance(network, MLP) else 3e-3,
            description="Training {:g} to {:g}".format(*interpolant.times),
        )
    if own:  # or every `drift` and `score` would carry a graph
        network.requires_grad_(False)
    return field, asdict(training) | {"held_out_rows": count if parts else 0}


def _odd_directions(field: Predictor, pairs: Pairs, rows: int) -> Tensor:
    """Up to eight directions along which an end is clearly split or flat."""
    ends = field.ends(pairs)[0 if pairs.noise is None else 1 :]
    directions, scores = (torch.cat(part) for part in zip(*map(odd_directions, ends), strict=True))
    # Pairs repeat their rows, and repeats are no evidence.
    clear = int((scores * min(1, rows / min(len(pairs.x1), MOST_ROWS)) ** 0.5 > 4).sum())
    return directions[scores.argsort(descending=True)[: min(clear, 8)]]


def _batches(field: Predictor, coupling: Coupling, generator: Generator) -> Iterator[Examples]:
    """Batches without end. Many are prepared at once, which spreads the cost of the small steps."""
    together = max(1, min(16, 256 // coupling.target[0].numel()))
    while True:
        many = examples(field, coupling.draw(together * BATCH, generator), generator)
        yield from map(Examples._make, zip(*(part.split(BATCH) for part in many), strict=True))
