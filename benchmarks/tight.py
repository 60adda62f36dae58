"""N(−0.1, I) to N(0.1, I) at σ = 1 from 20,000 points a side: the mean of diag Cov(X₀, X₁).

The truth is 0.618. Models carry 50,000 unseen rows, made to have exactly the source's variance.
"""

import torch

import driftbridge as db
from benchmarks.common import heading, row, seconds, timed


def diagonal(x, y):
    return f"{float(((x - x.mean(0)) * (y - y.mean(0))).mean()):.4f}"


def run(data):
    heading(
        "Cross-covariance",
        "d",
        "Plan alone",
        "neural",
        "Time",
        "From the plan",
        "Time",
        "fit",
        "Time",
    )
    for d in (5, 20, 50):
        torch.manual_seed(d)
        x0 = torch.randn(20_000, d) - 0.1
        x1 = torch.randn(20_000, d) + 0.1
        x = torch.randn(50_000, d)
        x, (i, j) = (x - x.mean(0)) / x.std(0) - 0.1, db.sinkhorn(x0, x1, 1.0).pairs(200_000)
        cells = [d, diagonal(x0[i], x1[j])]
        for solve in (
            lambda x0, x1: db.solvers.neural(x0, x1, db.Brownian(1), seed=0),
            lambda x0, x1: db.solvers.neural(x0, x1, db.Brownian(1), start="plan", seed=0),
            lambda x0, x1: db.fit(x0, x1, sigma=1, seed=0),
        ):
            bridge, took = timed(lambda solve=solve, x0=x0, x1=x1: solve(x0, x1))
            cells += [diagonal(x, bridge.transport(x, seed=0)), seconds(took)]
        row(*cells)
