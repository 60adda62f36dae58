"""Time to a summed L1 marginal error of 1e-3, against the best settings of POT and OTT-JAX.

Every answer is checked in float64 before its time counts. Times include the cost matrix and
exclude JAX's compilation. Each peer is tried in several settings and its fastest is quoted.
"""

import math
import statistics
import warnings

import jax
import numpy as np
import ot
import torch
from ott.geometry.pointcloud import PointCloud
from ott.problems.linear.linear_problem import LinearProblem
from ott.solvers.linear.acceleration import AndersonAcceleration, Momentum
from ott.solvers.linear.sinkhorn import Sinkhorn

import driftbridge as db
from benchmarks.common import (
    clusters,
    fastest,
    heading,
    mean_cost,
    real_snapshots,
    row,
    seconds,
    timed,
)

TOL = 1e-3
PATIENCE = 12
"""Seconds after which a peer's setting is given up; sooner, if another has already been faster."""


def problems(data):
    for d, share in ((2, 0.05), (2, 0.005), (2, 0.001), (50, 0.05), (50, 0.005)):
        yield "clusters", *clusters(4000, 4000, d), share
    yield "unequal sizes", *clusters(1000, 12_000, 10, seed=1), 0.01
    x, y = np.random.default_rng(2).standard_t(3, (2, 4000, 5))
    yield "heavy tails (Student's t, 3 degrees)", x, y + 1, 0.05
    for name, (x, y) in real_snapshots(data).items():
        yield name, x, y, 0.02


def marginal_error(plan):
    plan = np.asarray(plan, dtype=float)
    return sum(np.abs(plan.sum(axis) - 1 / plan.shape[1 - axis]).sum() for axis in (0, 1))


def from_duals(f, g, cost, epsilon):
    return np.exp((np.asarray(f, float)[:, None] + np.asarray(g, float) - cost) / epsilon)


def pot_settings(x, y, cost, epsilon):
    """For each setting: its name, the work for an iteration limit, and the plan from a result."""
    arrays = {
        "float32": lambda z: z.astype("f4"),
        "float64": lambda z: z,
    }
    for kind, method in (
        ("float32", "sinkhorn"),
        ("float64", "sinkhorn"),
        ("float64", "sinkhorn_stabilized"),
    ):
        given = [
            arrays[kind](z)
            for z in (np.full(len(x), 1 / len(x)), np.full(len(y), 1 / len(y)), x, y)
        ]

        def prepare(limit, given=given, method=method):
            a, b, x, y = given
            # POT's own test is an L2 norm at every tenth step, so it is switched off, and POT is
            # told how many iterations it needs.
            return lambda: ot.sinkhorn(
                a, b, ot.dist(x, y), 2 * epsilon, method, limit, stopThr=0, warn=False
            )

        yield f"{method}, {kind}", prepare, lambda plan: plan


def ott_settings(x, y, cost, epsilon):
    points = [jax.numpy.asarray(z, dtype="float32") for z in (x, y)]
    for name, options in {
        "kernel, momentum": {"lse_mode": False, "momentum": Momentum(start=10)},
        "Anderson": {"anderson": AndersonAcceleration(memory=5)},
        "plain": {},
    }.items():

        def prepare(limit, options=options):
            solver = Sinkhorn(
                threshold=TOL, max_iterations=limit, inner_iterations=min(limit, 10), **options
            )

            def solve(x, y):
                found = solver(LinearProblem(PointCloud(x, y, epsilon=2 * epsilon)))
                return found.f, found.g

            compiled = jax.jit(solve).lower(*points).compile()
            return lambda: jax.block_until_ready(compiled(*points))

        yield name, prepare, lambda duals: from_duals(*duals, 2 * cost, 2 * epsilon)


def best_of(settings, limit):
    """The least time under `limit` in which any setting reaches the tolerance, and its name."""
    best, name = math.inf, f"not in {limit:.2g} s"
    for label, prepare, to_plan in settings:

        def attempt(count, prepare=prepare, to_plan=to_plan):
            result, took = timed(prepare(count))
            return marginal_error(to_plan(result)), took

        # Grow the iteration count until it is enough, then close in on the least that is.
        allowed, low, high, before = min(best, limit), 0, 6, math.inf
        while True:
            error, took = attempt(high)
            if error <= TOL or not math.isfinite(error) or error == before or took > 0.8 * allowed:
                break
            low, before = high, error
            high = math.ceil(high * min(6, max(1.3, allowed / took)))
        if not error <= TOL:
            continue
        for _ in range(3):
            middle = max(1, (low + high) // 2)
            # The error falls about geometrically, which places the guess far better than halving.
            if 0 < low < high - 1 and error > 0 and before > TOL:
                middle = min(
                    high - 1,
                    math.ceil(
                        low + (high - low) * math.log(before / TOL) / math.log(before / error)
                    ),
                )
            found, short = attempt(middle)
            if found <= TOL:
                settled, high, error, took = middle > 0.95 * high, middle, found, short
            else:
                settled, low, before = middle > 0.95 * high, middle, found
            if settled:
                break
        if took < 1:
            took = fastest(prepare(high), budget=1)[1]
        if took < best:
            best, name = took, label
    return best, name


def run(data):
    warnings.simplefilter("ignore")  # the settings that fail say so at length
    np.seterr(all="ignore")
    heading(
        "Sinkhorn to 1e-3",
        "Problem",
        "Size",
        "ε / mean cost",
        "POT",
        "OTT-JAX",
        "driftbridge",
        "Ratio",
    )
    ratios = []
    for name, x, y, share in problems(data):
        x, y = (z.astype("f4").astype(float) for z in (x, y))  # the same points in either type
        epsilon, cost = share * mean_cost(x, y), ot.dist(x, y) / 2
        points = torch.tensor(x).float(), torch.tensor(y).float()
        plan, ours = fastest(lambda points=points, epsilon=epsilon: db.sinkhorn(*points, epsilon))
        error = marginal_error(from_duals(plan.f, plan.g, cost, epsilon) / cost.size)
        if not error <= TOL:
            raise SystemExit(f"{name}: driftbridge's error is {error}")
        peers = [best_of(pot_settings(x, y, cost, epsilon), PATIENCE)]
        peers.append(best_of(ott_settings(x, y, cost, epsilon), min(PATIENCE, 1.5 * peers[0][0])))
        peer = min(took for took, _ in peers)
        ratios.append(min(peer, PATIENCE) / ours)
        row(
            name,
            f"{len(x):,} × {len(y):,}, d = {x.shape[1]}",
            share,
            *(f"{seconds(took)} ({label})" if took < math.inf else label for took, label in peers),
            seconds(ours),
            f"{'over ' if peer > PATIENCE else ''}{ratios[-1]:.1f}×",
        )
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.1f}×; least {min(ratios):.1f}×.")
