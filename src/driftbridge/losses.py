"""The losses.

Matching regresses each head on its row of the table, at a random point of the path:

    E |head(x_t, t) − (r₀ x0 + r₁ x1 + r_w w)|².

Its minimiser is the conditional mean of the row, which is the quantity itself: flow matching
(Lipman et al. 2023) for the line, and bridge matching (Shi et al. 2023) for a pinned reference.

A network that takes the guidance scale w learns the guided field in one pass. With U the plain
target, and gradients stopped in its own outputs u, the target becomes

    direct:       (1 − w) u(∅) + w U
    fixed point:  U + (1 − 1/w) (u(c, w) − u(∅))        (Geng et al. 2025)

The second residual is exactly the first divided by w. So it reweights the scales, and has the
same ratio of signal to noise at each.
"""

from typing import Any

import torch
from torch import Generator, Tensor

from driftbridge.couplings import Pairs
from driftbridge.errors import InputError
from driftbridge.numerics.random import Seed, as_generator, uniform
from driftbridge.numerics.tensors import per_row
from driftbridge.predictors import Predictor
from driftbridge.regression import Examples, Recipe, examples

STRIDE = 0.1
"""The share of the span over which MeanFlow's derivative along a path is taken."""
STILL = 0.25
"""The share of MeanFlow's examples whose jump has no length, and so teach the velocity."""


def matching_loss(field: Predictor, pairs: Pairs, *, seed: Seed = None, **recipe: Any) -> Tensor:
    """The mean squared error of `field` on a batch, as a scalar to minimise.

    Args:
        recipe: `loss`, `density`, `drop` and `rule`; see `db.Recipe`.
    """
    choices, generator = Recipe(**recipe), as_generator(seed, pairs.x1.device)
    field.record(pairs, choices.drop)
    return squared_errors(field, examples(field, pairs, choices, generator), choices.rule).mean()


def squared_errors(field: Predictor, batch: Examples, rule: str = "fixed point") -> Tensor:
    """The weighted squared error of each output of the network."""
    output, truth = field.run(batch.inputs, batch.clock, batch.context, batch.guidance), batch.truth
    if batch.guidance is not None and batch.dropped is not None:
        with torch.no_grad():
            free = field.run(batch.inputs, batch.clock, None, batch.guidance)
            truth = _guided(truth, output, free, batch.guidance, batch.dropped, rule)
    return (output - truth).square() * batch.weights


def _guided(
    plain: Tensor, own: Tensor, free: Tensor, scale: Tensor, dropped: Tensor, rule: str
) -> Tensor:
    w = per_row(scale.masked_fill(dropped, 1), plain)
    return (1 - w) * free + w * plain if rule == "direct" else plain + (1 - 1 / w) * (own - free)


def meanflow_loss(
    field: Predictor,
    pairs: Pairs,
    *,
    teacher: Predictor | None = None,
    drop: float = 0.0,
    seed: Seed = None,
) -> Tensor:
    """The loss of MeanFlow (Geng et al. 2025), for a predictor with `jumps=True`.

    The mean velocity u over a jump from t to s obeys u = v + (s − t) du/dt, with the derivative
    taken along the flow at fixed s. The right side is the target. The derivative is a difference
    over one midpoint step, which needs no forward-mode pass and is far more stable than the limit.

    Args:
        teacher: A trained flow that supplies v, in place of the noisy x1 − x0. It learns faster.
        drop: As for `matching_loss`.
    """
    if not field.jumps:
        raise InputError("MeanFlow needs a network that takes the jump: pass jumps=True.")
    field.record(pairs, drop)
    generator, (start, stop) = as_generator(seed, pairs.x1.device), field.interpolant.times
    context, dropped, guidance = Recipe(drop=drop).conditions(field, pairs, generator)
    t, end = (start + (stop - start) * share for share in _jump_ends(len(pairs.x1), generator))
    x, v = field.interpolant.draw(pairs.x0, pairs.x1, t, ["velocity"])
    given = {"context": context, "guidance": guidance}
    mean = field.evaluate(x, t, "velocity", jump=end - t, **given)
    with torch.no_grad():
        flow = (teacher or field).evaluate(x, t, "velocity", **given)
        if teacher is not None:
            v = flow
        elif guidance is not None and dropped is not None:
            free = field.evaluate(x, t, "velocity", guidance=guidance)
            v = _guided(v, flow, free, guidance, dropped, "fixed point")
        h = (end - t).clamp(max=STRIDE * (stop - start))
        middle = (teacher or field).evaluate(
            x + per_row(h / 2, x) * flow, t + h / 2, "velocity", **given
        )
        later = field.evaluate(
            x + per_row(h, x) * middle, t + h, "velocity", jump=end - t - h, **given
        )
        steps = ((end - t) / h).nan_to_num(1)
        target = v + (middle - flow) + per_row(steps - 1, x) * (later - mean)
        unit = pairs.x0.std(0).clamp(min=1e-30) / (stop - start) if len(x) > 8 else 1
    errors = ((mean - target) / unit).square().flatten(1).mean(1) / steps.to(x.dtype)
    # Paths that pass between modes have huge derivatives, and would drown the others. Without a
    # teacher, errors near 1 are only the noise of v.
    return (errors / (errors.detach() + (1 if teacher is None else 1e-4)) ** 0.65).mean()


def _jump_ends(n: int, generator: Generator) -> tuple[Tensor, Tensor]:
    """Where jumps start and stop. Some have no length, and many touch an end, as sampling does."""
    start, stop = (1.5 * uniform(2 * n, generator) - 0.25).clamp(0, 1).view(2, n).sort(0).values
    return start, torch.where(uniform(n, generator) < STILL, start, stop)
