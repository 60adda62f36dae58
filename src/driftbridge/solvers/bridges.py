"""Bridges that are learned by matching, and so carry rows they have never seen."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Generator, Tensor, nn

from driftbridge import checks
from driftbridge.couplings import Coupling, Pairs, as_contexts
from driftbridge.errors import InputError
from driftbridge.examples import Recipe
from driftbridge.interpolants import Pinned
from driftbridge.marginals import Labelled, Points, as_cloud
from driftbridge.nn import Network
from driftbridge.numerics.random import Seed, as_generator
from driftbridge.numerics.tensors import as_span, is_image, same_event
from driftbridge.numerics.train import MOST_STEPS, budget
from driftbridge.preconditioning import Preconditioned
from driftbridge.process import Process
from driftbridge.references import Linear, Reference, as_reference
from driftbridge.solvers.matching import finished, hold_out, match, prepare
from driftbridge.solvers.nonlinear import Clock, Paths, Pushed
from driftbridge.solvers.pairing import Ends, first_coupling, movement, recoupled
from driftbridge.solvers.partners import Partnered

ROUNDS, IMAGE_ROUNDS, LEAST_NONLINEAR = 6, 2, 4
MOVED, TURNED = 0.005, 0.03
"""Changes of correlation, beyond chance, under which the coupling counts as settled."""
LATER_PACE = 0.3
"""Of learning after the first round. At the full rate a network first loses what it knew."""
IMAGE_STEPS = 12
"""Of simulation, when images are paired again."""


def neural(
    x0: Any,
    x1: Any,
    reference: Reference,
    times: Any = (0, 1),
    *,
    paired: bool = False,
    context: Any = None,
    start: Process | str | None = None,
    rounds: int | None = None,
    network: nn.Module | str | None = None,
    steps: int | None = None,
    seed: Seed = None,
) -> Process:
    """Iterative Markovian fitting (Shi et al. 2023), in both directions at once.

    A round regresses both drifts on the reference's paths between pairs, and pairs the rows again
    by simulating them. That converges to the bridge from any start. From a good one it takes a
    round or two, and `report["rounds"]` shows how far each moved the coupling.

    Args:
        x0, x1: `(n, *event)` and `(m, *event)`, or weighted `Points`.
        reference: Any. A `Diffusion` needs noise and a differentiable drift; see `nonlinear`.
        times: Of x0 and of x1.
        paired: Row i of x0 is known to have become row i of x1, and paths keep to that.
        context: A class or a vector for each row, as `(for x0, for x1)`, or just one if `paired`.
            Bind one with `given`.
        start: The first pairs: "plan", "independent", or a process, which is used if its rows
            pass for the data. By default a mixture bridge on those terms, or else the plan.
        rounds: Exactly this many. By default up to 6, until the coupling stops moving. Without
            noise there is one, on exact transport, and the result is a flow.
        network, seed: As for `flow`. With noise the network has two heads, the drift and the
            backward drift.
        steps: Of training in the first round; each later one takes half as many.
    """
    clouds, times = [as_cloud(x0, "x0"), as_cloud(x1, "x1")], as_span(times)
    same_event(clouds[0].x, clouds[1].x)
    reference, images = as_reference(reference, times), is_image(clouds[0].x.shape[1:])
    ends = Ends(clouds, _contexts(context, clouds, paired))
    steps = checks.count(
        budget(max(len(c.x) for c in clouds)) * (2 if images else 1) if steps is None else steps,
        "steps",
        most=MOST_STEPS,
    )
    _check(ends, reference, paired, start, rounds)
    generator, clock = as_generator(seed, clouds[0].x.device), None
    if not isinstance(reference, Linear):
        clock = Clock(as_reference(reference, times, "A bridge with its own drift"), times)
    path = Pinned(reference, times) if clock is None else clock.path
    if paired:
        labels = None if ends.contexts is None else ends.contexts[1]
        coupling = Coupling.of_rows(
            Pairs(clouds[0].x, clouds[1].x).x0, clouds[1], generator, labels
        )
        report: dict[str, Any] = {"start": "given pairs"}
    else:
        coupling, report = first_coupling(ends, path, start, generator)
    heads = ["drift", "backward_drift"] if reference.sigma else ["velocity"]
    field = prepare(coupling, path, heads, network, generator)
    drop = 0.1 if context is not None and not paired and isinstance(field.network, Network) else 0
    source = clouds[0] if ends.contexts is None else Labelled(clouds[0], ends.contexts[0])
    process = Process(
        field if clock is None else Pushed(field, clock), source, {"solver": "neural"} | report
    )
    if paired or not reference.sigma:
        process.report["training"] = match(field, coupling, Recipe(drop=drop), steps, generator)
    else:
        _iterate(process, field, ends, coupling, Recipe(drop=drop), rounds, steps, generator)
    finished(field, network)
    if paired and not images:  # the paths of images do not meet
        partnered = Partnered.learn(field, clouds, labels, max(steps // 2, 1), generator)
        return Process(partnered, source, process.report)
    return process


def _iterate(
    process: Process,
    field: Preconditioned,
    ends: Ends,
    coupling: Coupling,
    recipe: Recipe,
    rounds: int | None,
    steps: int,
    generator: Generator,
) -> None:
    """Match, pair again and repeat, with the same rows held out throughout."""
    x, (rest, held) = ends.clouds[0].x, hold_out(field, coupling, generator)
    rows, images = max(len(cloud.x) for cloud in ends.clouds), is_image(x.shape[1:])
    kept = (
        None
        if held is None
        else [
            (k % len(cloud.x)).unique()
            for k, cloud in zip((held.rows, held.columns), ends.clouds, strict=True)
        ]
    )
    options = {"steps": IMAGE_STEPS} if images else {}
    count, paths = (
        min(max(4 * rows, 1000 if images else 2000), 30_000, max(1000, 2**22 // x[0].numel())),
        None,
    )
    if isinstance(process.field, Pushed):
        paths = Paths(
            field,
            process.field.clock,
            torch.cat([c.sample(500, generator) for c in ends.clouds]),
            generator,
        )
        count = paths.most
        parts = [
            rest.draw(2 * count, generator),
            *([] if held is None else [held.take(torch.arange(len(held)), generator)]),
        ]
        first, last = torch.cat([p.x0 for p in parts]), torch.cat([p.x1 for p in parts])
        coupling = Coupling.of_rows(first, last, generator)
        rest, held = (
            coupling.subset(coupling.rows < 2 * count),
            held and coupling.subset(coupling.rows >= 2 * count),
        )
        paths.between(first, last)
    history = process.report["rounds"] = []
    for index in range(rounds or (IMAGE_ROUNDS if images else ROUNDS)):
        if index:
            rest, held, simulated = recoupled(
                process, ends, kept, count, generator, paths.times if paths else None, **options
            )
            field.recouple(
                replace(rest, head=None).draw(min(len(rest), 2**23 // x[0].numel()), generator)
            )
            if paths is not None:
                paths.between(simulated[0], simulated[-1], simulated)
        training = match(
            field,
            rest,
            recipe,
            max(steps // 2, 1) if index else steps,
            generator,
            (rest, held),
            paths.teach if paths else None,
            LATER_PACE if index else 1.0,
        )
        found = movement(
            process, rest, 64 if images else min(max(rows, 300), 3000), generator, **options
        )
        history.append(found)
        process.report["training"] = training
        process.report["settled"] = settled = (
            abs(found["moved"]) <= MOVED + 2 * found["moved_by_chance"]
            and found["turned"] <= TURNED + 2 * found["turned_by_chance"]
        )
        # A projection only tightens a plan. Once it stops doing so, the rest is the network's blur.
        stalled = (
            paths is None
            and found["moved"] < 0
            and (index or process.report["start"] in ("plan", "mixture"))
        )
        if (
            rounds is None
            and (settled or stalled)
            and (paths is None or index + 1 >= LEAST_NONLINEAR)
        ):
            break


def _contexts(context: Any, clouds: Sequence[Points], paired: bool) -> list[Tensor] | None:
    if context is None:
        return None
    if paired and not isinstance(context, tuple):
        context = context, context
    if not isinstance(context, tuple | list) or len(context) != 2:
        raise InputError("context must be a pair: one for the rows of x0, and one for those of x1.")
    first, last = (
        as_contexts(each, len(c.x)).to(c.x.device) for each, c in zip(context, clouds, strict=True)
    )
    if first.shape[1:] != last.shape[1:] or not (first.isfinite().all() and last.isfinite().all()):
        raise InputError(
            "The two contexts must be finite, and both classes or both vectors of one length."
        )
    return [first, last]


def _check(ends: Ends, reference: Reference, paired: bool, start: Any, rounds: int | None) -> None:
    if rounds is not None:
        checks.count(rounds, "rounds", most=1000)
    if paired and (start is not None or rounds is not None):
        raise InputError(
            "Known pairs are never paired again, so they take neither start nor rounds."
        )
    if not reference.sigma and (rounds or 1) > 1:
        raise InputError("Without noise there is one round. To straighten its paths, use reflow.")
    if not isinstance(reference, Linear) and (paired or ends.contexts is not None):
        raise InputError("paired and context need a linear reference, such as db.Brownian.")
    alike = [bool((cloud.x == cloud.x[0]).all()) for cloud in ends.clouds]
    if not reference.sigma and alike[0] != alike[1]:
        raise InputError(
            "One side is a single point and the other is not. Paths without noise cannot split "
            "or merge: use a sigma above 0."
        )
