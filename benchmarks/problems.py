"""The control problems of Domingo-Enrich et al. (2024), as plain functions, with their answers."""

import math
from typing import Any, NamedTuple

import torch

import driftbridge as db


class Task(NamedTuple):
    reference: Any
    cost: Any
    start: Any
    optimal: Any  # (x, t) to the control
    log_z: float


def exactly(reference, cost, start):
    best = db.solvers.control(reference, cost, start, method="riccati")
    return Task(reference, cost, start, best.control, -float(best.value(start[None], 0)))


def quadratic(rate, running, terminal, seed=0):
    start = 0.5 * torch.randn(20, generator=torch.Generator().manual_seed(seed))
    cost = db.Cost(lambda x, t: running * x.square().sum(1), lambda x: terminal * x.square().sum(1))
    return exactly(db.Diffusion(lambda x, t: rate * x), cost, start)


def linear(seed=0):
    xi = 0.1 * torch.randn(10, 10, generator=torch.Generator().manual_seed(seed))
    eye = torch.eye(10)
    reference = db.Diffusion(lambda x, t: x @ (xi - eye).T, eye + xi)
    return exactly(reference, db.Cost(terminal=lambda x: x.sum(1)), torch.zeros(10))


def wells(kappa, nu):
    reference = db.Diffusion(lambda x, t: -4 * kappa * x * (x.square() - 1))
    return reference, db.Cost(terminal=lambda x: (nu * (x.square() - 1).square()).sum(1))


def double_well(hard=3, easy=7):
    """It is a product, so 1-D grids give the truth."""
    steep, mild = (
        db.solvers.control(*wells(*each), [0.0], time_steps=1024) for each in ((5, 3), (1, 1))
    )

    def optimal(x, t):
        parts = zip((steep, mild), x.split([hard, easy], 1), strict=True)
        return torch.cat(
            [each.field.control(z.reshape(-1, 1), float(t)).view(z.shape) for each, z in parts], 1
        )

    sizes = (torch.tensor([big] * hard + [1.0] * easy) for big in (5, 3))
    log_z = -float(hard * steep.value([[0.0]], 0) + easy * mild.value([[0.0]], 0))
    return Task(*wells(*sizes), torch.zeros(hard + easy), optimal, log_z)


def relative_error(task, control, n=2000, steps=200):
    """E∫|u − u*|² over E∫|u*|², on optimal paths."""
    reference = task.reference
    x, generator, sums = task.start.expand(n, -1), torch.Generator().manual_seed(0), torch.zeros(2)
    for k in range(steps):
        for t, last in ((k / steps, False), ((k + 0.5) / steps, True)):
            u = task.optimal(x, t)
            if last:
                sums += torch.stack([(control(x, t) - u).square().sum(), u.square().sum()]).detach()
            kick = u / (2 * steps) + torch.randn(u.shape, generator=generator) / math.sqrt(
                2 * steps
            )
            x = x + reference.drift(x, t) / (2 * steps) + reference.spread(kick, x)
    return float(sums[0] / sums[1])


def many_well(x):
    """Noé et al.'s double well in each pair of coordinates."""
    first, second = x[:, ::2], x[:, 1::2]
    return (-(first**4) + 6 * first**2 + 0.5 * first - second**2 / 2).sum(1)


def many_well_truth(d):
    """log Z, and the share of each deeper well."""
    x = torch.linspace(-6, 6, 120_001, dtype=torch.float64)
    density = (-(x**4) + 6 * x**2 + 0.5 * x).exp()
    return d / 2 * math.log(float(density.sum()) * 1e-4 * math.sqrt(2 * math.pi)), float(
        density[x > 0].sum() / density.sum()
    )


def threshold(d, probability=1e-9):
    """An Ornstein–Uhlenbeck process whose coordinates must sum to a rare level."""
    level = -float(torch.special.ndtri(torch.tensor(probability, dtype=torch.float64)))
    level *= math.sqrt(d * (1 - math.exp(-2)) / 2)
    return db.Diffusion(lambda x, t: -x), lambda x: x.sum(1) > level, torch.zeros(d)
