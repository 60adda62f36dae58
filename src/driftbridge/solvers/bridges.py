"""Bridges that are learned by matching, and so carry rows they have never seen."""

from typing import Any

from torch import Generator, nn

from driftbridge import checks
from driftbridge.couplings import Coupling, Pairs
from driftbridge.errors import InputError
from driftbridge.examples import Recipe
from driftbridge.interpolants import Pinned
from driftbridge.marginals import Points, as_cloud
from driftbridge.numerics.random import Seed, as_generator
from driftbridge.numerics.tensors import same_event
from driftbridge.numerics.train import MOST_STEPS
from driftbridge.process import Process
from driftbridge.references import Reference
from driftbridge.solvers.closed_form import bridge_plan, plan_report
from driftbridge.solvers.matching import finished, match, prepare

MOST_PLANNED = 30_000
"""A plan takes quadratic time, so a larger cloud is subsampled to this many points."""


def neural(
    x0: Any,
    x1: Any,
    reference: Reference,
    times: Any = (0, 1),
    *,
    paired: bool = False,
    network: nn.Module | str | None = None,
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
    field = prepare(coupling, interpolant, heads, network, generator)
    report["training"] = match(field, coupling, Recipe(), steps, generator)
    return Process(finished(field, network), source, report)


def _at_most(cloud: Points, most: int, generator: Generator) -> Points:
    return cloud if len(cloud.x) <= most else Points(cloud.sample(most, generator))
