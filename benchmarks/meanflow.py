"""Few calls on the 16-mode mixture: energy distance between 5,000 draws and 5,000 true ones.

Figures are means over five draws. Two true samples give the floor.
"""

from functools import partial

import torch

import driftbridge as db
from benchmarks.common import heading, row, seconds, timed
from benchmarks.flow import ROWS, draw
from driftbridge.metrics import energy_distance


def run(data):
    torch.manual_seed(1)
    means = 2 * torch.randn(16, 8)
    rows = draw(means, ROWS)

    def distance(sample):
        return f"{sum(energy_distance(sample(5000), draw(means, 5000)) for _ in range(5)) / 5:.4f}"

    heading("Few calls, 16 modes", "Method", "Fit", "1 call", "2 calls", "4 calls", "50 calls")
    for method, stepper in (("neural", "euler"), ("reflow", "euler"), ("meanflow", None)):
        model, took = timed(partial(db.fit, rows, method=method, seed=0))
        row(
            method,
            seconds(took),
            *(distance(partial(model.sample, steps=n, method=stepper)) for n in (1, 2, 4, 50)),
        )
    print(f"\nTwo true samples: {distance(partial(draw, means))}.")
