"""`db.fit` on 20,000 Gaussian points a side in 5-D, against the closed form.

The error is that of Cov(X₀, X₁) in the Frobenius norm, on 100,000 unseen rows. The exact bridge
between the training samples' own moments shows how much of it is sampling.
"""

import torch

import driftbridge as db
from benchmarks.common import heading, row, seconds, timed
from driftbridge.numerics.linalg import covariance


def errors(model, x0, x1, truth):
    joints = (
        covariance(x0, model.transport(x0, seed=0)),
        covariance(model.transport(x1, 1, 0, seed=0), x1),
    )
    return [f"{(joint - truth).norm() / truth.norm():.1%}" for joint in joints]


def run(data):
    heading("Gaussian bridge from samples", "σ", "Fit", "Forward", "Backward", "Sampling alone")
    for seed, sigma in enumerate((0.25, 0.5, 1, 2), 10):
        torch.manual_seed(seed)
        roots = torch.randn(2, 5, 5)
        source, target = (
            db.Normal(torch.randn(5), root @ root.T / 5 + 0.3 * torch.eye(5)) for root in roots
        )
        truth = db.solvers.gaussian(source, target, db.Brownian(sigma)).field.cross
        train, test = ((source.sample(n), target.sample(n)) for n in (20_000, 100_000))
        model, took = timed(lambda train=train, sigma=sigma: db.fit(*train, sigma=sigma, seed=0))
        floor = errors(db.fit(*train, sigma=sigma, method="gaussian"), *test, truth)
        row(sigma, seconds(took), *errors(model, *test, truth), ", ".join(floor))
