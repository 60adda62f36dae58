"""`solvers.grid`: its accuracy, its time against OTT-JAX, and its memory.

The timed problems are on the unit square in float64, to a marginal error of 1e-6. Each result is
checked by a separate log-sum-exp. OTT's time leaves out compilation.
"""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

import driftbridge as db
from benchmarks.common import fastest, heading, row, seconds, timed

SOURCE = db.Normal(torch.tensor([-1, 0.5]).double(), [[1, 0.3], [0.3, 0.5]])
TARGET = db.Normal(torch.tensor([2, -1]).double(), [[0.6, -0.2], [-0.2, 1.5]])


def errors(bridge, exact, times):
    worst = 0
    for t in times:
        x = exact.sample(1000, t, seed=0)
        truth = exact.drift(x, t)
        worst = max(worst, float((bridge.drift(x, t) - truth).norm() / truth.norm()))
    return worst, abs(bridge.report["kl"] / exact.report["kl"] - 1)


def accuracy():
    heading(
        "Grid against the Gaussian bridge", "Reference", "Drift, worst of 101 times", "KL", "Time"
    )
    for reference in (
        db.Brownian(0.8),
        db.OrnsteinUhlenbeck(0.7, 0.8),
        db.VariancePreserving(0.1, 4),
    ):
        bridge, took = fastest(
            lambda reference=reference: db.solvers.grid(SOURCE, TARGET, reference)
        )
        found = errors(
            bridge, db.solvers.gaussian(SOURCE, TARGET, reference), torch.linspace(0, 1, 101)
        )
        row(reference, *(f"{error:.0e}" for error in found), seconds(took))
    heading(
        "The scheme, given that OU drift as a function", "Cells", "Steps", "Drift", "KL", "Time"
    )
    exact = db.solvers.gaussian(SOURCE, TARGET, db.OrnsteinUhlenbeck(0.7, 0.8))
    reference = db.Diffusion(lambda x, t: -0.7 * x, 0.8)
    for n in (96, 192, 384):
        bridge, took = timed(
            lambda n=n: db.solvers.grid(SOURCE, TARGET, reference, shape=n, steps=n // 24)
        )
        row(
            f"{n}²",
            n // 24,
            *(f"{error:.1e}" for error in errors(bridge, exact, (0.25, 0.5))),
            seconds(took),
        )


def densities(name, n, d=2):
    x = torch.cartesian_prod(*[(torch.arange(n).double() + 0.5) / n] * d)

    def blobs(centres, width):
        return (
            (torch.cdist(x[:, :2], torch.tensor(centres).double()).square() / (-2 * width**2))
            .exp()
            .sum(1)
        )

    depth = ((x[:, 2:] - 0.5).square().sum(1) / -0.03).exp()
    radius = (x - 0.5).norm(dim=1)
    ends = {
        "blobs": (
            blobs([(0.2, 0.25), (0.35, 0.75)], 0.09) * depth,
            blobs([(0.8, 0.2), (0.7, 0.55), (0.55, 0.85)], 0.07) * depth,
        ),
        "square to ring": (
            ((x - 0.4).abs().amax(1) < 0.25).double(),
            ((radius - 0.35).abs() < 0.08).double(),
        ),
    }[name]
    return [(end / end.sum()).view([n] * d) for end in ends]


def marginal_error(f, g, a, b, sigma):
    """Of the plan exp(f_i + g_j − |x_i − y_j|² / 2σ²)."""
    axis = (torch.arange(len(a)).double() + 0.5) / len(a)
    kernel = (axis[:, None] - axis).square() / (-2 * sigma**2)

    def spread(logs):
        for _ in range(logs.ndim):
            lines = logs.reshape(len(a), -1).T
            logs = torch.cat(
                [(part[:, None] + kernel).logsumexp(2) for part in lines.split(4)]
            ).view(a.shape)
        return logs

    return float(((f + spread(g)).exp() - a).abs().sum() + ((g + spread(f)).exp() - b).abs().sum())


def ours(a, b, sigma, repeat=fastest):
    bridge, took = repeat(lambda: db.solvers.grid(a, b, db.Brownian(sigma), tol=1e-6))
    scale = a.ndim * (
        torch.tensor(2 * torch.pi * sigma**2).double().log() / 2
        + 2 * torch.tensor(len(a)).double().log()
    )
    return (
        bridge,
        took,
        lambda: marginal_error(
            bridge.field.behind.logs - scale, bridge.field.ahead.logs, a, b, sigma
        ),
    )


def ott(a, b, sigma):
    """The time of each setting that gets there."""
    import jax
    from ott.geometry.grid import Grid
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.acceleration import Momentum
    from ott.solvers.linear.sinkhorn import Sinkhorn

    jax.config.update("jax_enable_x64", True)
    axis, found = (jax.numpy.arange(len(a)) + 0.5) / len(a), {}
    masses = [jax.numpy.asarray(mass.flatten().numpy()) for mass in (a, b)]
    for name, options in {
        "default": {},
        "kernel": {"lse_mode": False},
        "kernel, momentum": {"lse_mode": False, "momentum": Momentum(start=20)},
    }.items():

        def solve(a, b, options=options):
            problem = LinearProblem(Grid(x=[axis, axis], epsilon=2 * sigma**2), a, b)
            solved = Sinkhorn(threshold=1e-6, max_iterations=5000, **options)(problem)
            return solved.f, solved.g

        compiled = jax.jit(solve).lower(*masses).compile()
        duals, took = fastest(lambda compiled=compiled: jax.block_until_ready(compiled(*masses)))
        f, g = (
            torch.tensor(dual.tolist(), dtype=torch.float64).view(a.shape) / (2 * sigma**2)
            for dual in duals
        )
        found[name] = took if marginal_error(f, g, a, b, sigma) < 2e-6 else None
    return found


def large(n, d, sigma):
    a, b = densities("blobs", n, d)
    bridge, took, error = ours(a, b, sigma, timed)
    sampled = timed(lambda: bridge.sample(10_000))[1]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    return took, sampled, peak, error()


def run(data):
    accuracy()
    heading(
        "Grid, size and small noise",
        "Cells",
        "σ",
        "Checked error",
        "Solve",
        "10,000 paths",
        "Peak memory",
    )
    for n, d, sigma in ((256, 2, 0.01), (1024, 2, 0.05), (96, 3, 0.05)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            took, sampled, peak, error = pool.submit(large, n, d, sigma).result()
        row(
            f"{n}{'²³'[d - 2]}",
            sigma,
            f"{error:.0e}",
            seconds(took),
            seconds(sampled),
            f"{peak / 1e9:.2f} GB",
        )
    heading(
        "Grid 256², σ = 0.05",
        "Problem",
        "Ours",
        "Checked error",
        "OTT, default",
        "Kernel mode",
        "With momentum",
    )
    for name in ("blobs", "square to ring"):
        a, b = densities(name, 256)
        _, took, error = ours(a, b, 0.05)
        theirs = [
            f"{seconds(t)} ({t / took:.3g}×)" if t else "fails" for t in ott(a, b, 0.05).values()
        ]
        row(name, seconds(took), f"{error():.0e}", *theirs)
