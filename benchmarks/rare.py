"""An event of probability 1e-9, given only as a test of the end: dX = −X dt + dB, and ΣX > a level.

The 100 further estimates reuse the control, with 2,000 fresh paths each.
"""

import driftbridge as db
from benchmarks.common import heading, row, seconds, timed
from benchmarks.problems import threshold


def run(data):
    heading(
        "Rare event", "d", "Method", "Estimate", "Standard error", "Time", "Intervals that cover"
    )
    for d in (1, 10):
        problem = threshold(d)
        found, took = timed(lambda problem=problem: db.rare_event(*problem, seed=0))
        again = [
            db.rare_event(*problem, control=found.control, n=2000, seed=seed).interval
            for seed in range(1, 101)
        ]
        covered = sum(0 < low < 1e-9 < high for low, high in again)
        row(
            d,
            found.control.report["method"],
            f"{found.probability:.4g}",
            f"{found.relative_stderr:.2%}",
            seconds(took),
            f"{covered} of 100",
        )
