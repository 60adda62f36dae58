"""The matching loss: regress each head on its row of the table, at a random point of the path.

    loss = E |head(x_t, t) − (r₀ x0 + r₁ x1 + r_w w)|²

Its minimiser is the conditional mean of the row, which is the quantity itself: flow matching
(Lipman et al. 2023) for the line, and bridge matching (Shi et al. 2023) for a pinned reference.
"""

import math

import torch
from torch import Generator, Tensor

from driftbridge.couplings import Pairs
from driftbridge.numerics.kernels import BITS
from driftbridge.numerics.random import Seed, as_generator, uniform
from driftbridge.predictors import Examples, Predictor

GROUP = 256
MOST_SHARED = 32
"""In more dimensions than this, no two paths of a batch come near enough to share a target."""


def matching_loss(field: Predictor, pairs: Pairs, seed: Seed = None) -> Tensor:
    """The mean squared error of `field` on a batch, as a scalar to minimise."""
    return squared_errors(field, examples(field, pairs, as_generator(seed, pairs.x1.device))).mean()


def squared_errors(field: Predictor, batch: Examples) -> Tensor:
    """The weighted squared error of each output of the network."""
    return (field.run(batch.inputs, batch.clock) - batch.truth).square() * batch.weights


def examples(field: Predictor, pairs: Pairs, generator: Generator, share: bool = True) -> Examples:
    """A regression problem from pairs: one random time for each, short of the singular ends."""
    interpolant, (start, stop) = field.interpolant, field.interpolant.times
    edge = 0.005 if field.reference.sigma else 1e-6
    t = field.warp(edge + (1 - 2 * edge) * uniform(len(pairs.x1), generator), field.focus)
    t = t.clamp(math.nextafter(start, stop), math.nextafter(stop, start))
    x0, x1 = field.ends(pairs)
    x, *truths = interpolant.draw(x0, x1, t, field.heads, generator)
    if share and x[0].numel() <= MOST_SHARED and (field.reference.sigma or pairs.noise):
        moves = _shared_ends(field, pairs, x0, x1, x, t)
        zero = torch.zeros_like(x)
        truths = [
            truth + interpolant.convert(head, zero, t, **moves)
            for head, truth in zip(field.heads, truths, strict=True)
        ]
    return field.examples(x, t, truths)


@torch.no_grad()
def _shared_ends(
    field: Predictor, pairs: Pairs, x0: Tensor, x1: Tensor, x: Tensor, t: Tensor
) -> dict[str, Tensor]:
    """How far each end moves when it is replaced by its mean over all pairs that could explain x_t.

    Any pair of a group might have produced x_t, with a Gaussian likelihood. The posterior mean
    of the ends is a target with the same expectation and far less variance (Xu, Tong and
    Jaakkola 2023, Stable target field); in 8 dimensions it halves the error at equal time.
    """
    a, b, v = (part + 0 * t for part in field.interpolant.coefficients(t)[0])
    a, b, c = (part.to(x.dtype)[:, None] for part in (a, b, v.sqrt()))
    ends = {"source": x0.flatten(1), "target": x1.flatten(1)}
    if pairs.noise is not None and not field.reference.sigma:
        del ends["source"]
        noise, points, gains = pairs.noise.whiten(pairs.x0), [pairs.noise.whiten(pairs.x1)], [b / a]
    else:
        noise, unit = (x.flatten(1) - a * ends["source"] - b * ends["target"]) / c, c.max()
        points, gains = [end / unit for end in ends.values()], [a * unit / c, b * unit / c]
    # x_t, in units of its noise, is noise + Σ gain · point. Expand the square in the other pair.
    points = [point - point.mean(0) for point in points]
    both = list(zip(gains, points, strict=True))
    seen = noise + sum(gain * point for gain, point in both)
    queries = [gain * seen for gain in gains] + [-g * h / 2 for g in gains for h in gains]
    keys = points + [(p * q).sum(1, keepdim=True) for p in points for q in points]
    values = torch.cat(list(ends.values()), 1)
    values = values - values.mean(0)
    moves = torch.zeros_like(values)
    groups = (
        part.split(GROUP)
        for part in (torch.cat(queries, 1) * BITS, torch.cat(keys, 1), values, moves)
    )
    for query, key, value, move in zip(*groups, strict=True):
        logits = query @ key.T.to(query)
        weights = logits.sub_(logits.amax(1, keepdim=True)).clamp_(min=-60).exp2_().to(value)
        move.copy_(weights @ value / weights.sum(1, keepdim=True) - value)
    # Where the noise is tiny, rounding would decide the weights: keep the pair's own ends.
    reach = torch.stack([gain**2 * point.square().sum(1).mean() for gain, point in both]).sum(0)
    moves = torch.where(reach < 1e4, moves, 0)
    return {
        end: move.reshape(x.shape)
        for end, move in zip(ends, moves.chunk(len(ends), 1), strict=True)
    }
