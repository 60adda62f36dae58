"""Two single-threaded processes against one, on the same work. Start-up is not counted.

Quality is the held-out loss, and for Sinkhorn how far the duals differ, in units of ε.
"""

import json
import os
import subprocess
import sys
import warnings

import numpy as np
import torch
from sklearn.datasets import load_digits

import driftbridge as db
from benchmarks.common import clusters, heading, mean_cost, row, seconds, timed


def work():
    warnings.simplefilter("ignore", db.DriftbridgeWarning)
    digits = torch.tensor(load_digits().images).float()[:, None]
    images = torch.nn.functional.interpolate(digits, 32, mode="bilinear")
    x, y = clusters(20_000, 20_000, 50)
    with db.together():
        db.solvers.flow(images, steps=5, seed=0)
        flow, training = timed(lambda: db.solvers.flow(images, steps=400, seed=0))
        _, sampling = timed(lambda: flow.sample(500, seed=0))
        runs = [
            timed(lambda: db.sinkhorn(x, y, 0.005 * mean_cost(x, y), memory=0)) for _ in range(3)
        ]
        plan, pairing = min(runs, key=lambda each: each[1])
    if os.environ["RANK"] == "0":
        duals = ((plan.g - plan.g.mean()) / plan.epsilon).tolist()
        print(
            json.dumps([[training, sampling, pairing], flow.report["training"]["held_out"], duals])
        )


def run(data):
    found = []
    for count in "12":
        launch = [
            "-m",
            "torch.distributed.run",
            "--master-addr",
            "127.0.0.1",
            "--nproc-per-node",
            count,
        ]
        settings = os.environ | {"OMP_NUM_THREADS": "1"}
        words = [sys.executable, *launch, "-m", "benchmarks.ranks"]
        found.append(json.loads(subprocess.check_output(words, env=settings)))
    (one, first, duals), (two, second, others) = found
    heading("Two processes against one", "Work", "One", "Two", "Ratio", "Quality")
    names = "400 steps on 32 × 32 images", "500 such images", "Streamed Sinkhorn, 20,000², d = 50"
    notes = f"{first:.4f} and {second:.4f}", "", f"{np.abs(np.subtract(duals, others)).mean():.0e}"
    for name, slow, fast, note in zip(names, one, two, notes, strict=True):
        row(name, seconds(slow), seconds(fast), f"{slow / fast:.2f}×", note)


if __name__ == "__main__":
    work()
