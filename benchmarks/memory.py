"""Peak memory of a whole process that solves 30,000 × 30,000 in 50-D and draws pairs."""

import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

import driftbridge as db
from benchmarks.common import clusters, heading, mean_cost, row, seconds, timed


def solve(share):
    x, y = (torch.tensor(z) for z in clusters(30_000, 30_000, 50))
    plan, took = timed(lambda: db.sinkhorn(x, y, share * mean_cost(x.numpy(), y.numpy())))
    plan.pairs()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    rows, columns = [], torch.zeros(len(y), dtype=torch.float64)
    for part, f in zip(x.split(100), plan.f.split(100), strict=True):
        block = ((f[:, None] + plan.g - torch.cdist(part, y).square() / 2) / plan.epsilon).exp()
        rows.append(block.mean(1))
        columns += block.sum(0) / len(x)
    return took, peak, float((torch.cat(rows) - 1).abs().mean() + (columns - 1).abs().mean())


def run(data):
    heading(
        "Sinkhorn at 30,000 × 30,000, d = 50",
        "ε / mean cost",
        "Error in float64",
        "Time",
        "Peak memory",
    )
    for share in (0.05, 0.005, 0.001):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            took, peak, error = pool.submit(solve, share).result()
        row(share, f"{error:.1e}", seconds(took), f"{peak / 1e9:.2f} GB")
