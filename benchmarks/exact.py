"""Exact transport against POT's dense network simplex. The costs must agree."""

import math

import ot

import driftbridge as db
from benchmarks.common import clusters, fastest, heading, real_snapshots, row, seconds


def run(data):
    heading("Exact transport", "Problem", "Size", "POT", "driftbridge", "Ratio")
    problems = [("clusters", clusters(n, n, d)) for n in (256, 1000, 8000) for d in (2, 50)]
    for name, (x, y) in [*problems, *real_snapshots(data).items()]:
        truth, peer = fastest(lambda x=x, y=y: ot.emd2([], [], ot.dist(x, y), numItermax=10**9) / 2)
        cost, ours = fastest(lambda x=x, y=y: db.sinkhorn(x, y, 0).cost())
        if not math.isclose(cost, truth, rel_tol=1e-8):
            raise SystemExit(f"{name}: cost {cost}, but POT finds {truth}")
        size = f"{len(x):,} × {len(y):,}, d = {x.shape[1]}"
        row(name, size, seconds(peer), seconds(ours), f"{peer / ours:.1f}×")
