"""Two single-threaded processes against one, on the same work. Start-up is not counted.

Each count is launched three times, in turn, and its least times are kept. Quality is the held-out
loss, and for Sinkhorn how far the duals differ, in units of ε. The last row is the machine's
ceiling: each process makes as many passes over its share of the rows, and tells no other.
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
    epsilon = 0.005 * mean_cost(x, y)
    with db.together():
        db.solvers.flow(images, steps=5, seed=0)
        flow, training = timed(lambda: db.solvers.flow(images, steps=400, seed=0))
        _, sampling = timed(lambda: flow.sample(500, seed=0))
        plan, pairing = timed(lambda: db.sinkhorn(x, y, epsilon, memory=0))
    own = np.split(x, int(os.environ["WORLD_SIZE"]))[int(os.environ["RANK"])]
    apart, alone = timed(lambda: db.sinkhorn(own, y, epsilon, memory=0))
    times = [training, sampling, pairing, alone * plan.iterations / apart.iterations]
    if os.environ["RANK"] == "0":
        duals = ((plan.g - plan.g.mean()) / plan.epsilon).tolist()
        print(json.dumps([times, flow.report["training"]["held_out"], duals]))


def launch(count):
    options = "--master-addr", "127.0.0.1", "--nproc-per-node", str(count)
    words = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "benchmarks.ranks"]
    return json.loads(subprocess.check_output(words, env=os.environ | {"OMP_NUM_THREADS": "1"}))


def run(data):
    found = [launch(count) for count in (1, 2) * 3]
    one, two = (np.min([times for times, *_ in found[k::2]], 0) for k in (0, 1))
    (_, first, duals), (_, second, others) = found[:2]
    heading("Two processes against one", "Work", "One", "Two", "Ratio", "Quality")
    notes = {
        "400 steps on 32 × 32 images": f"{first:.4f} and {second:.4f}",
        "500 such images": "",
        "Streamed Sinkhorn, 20,000², d = 50": f"{np.abs(np.subtract(duals, others)).mean():.0e}",
        "Those passes, with nothing exchanged": "",
    }
    for (name, note), slow, fast in zip(notes.items(), one, two, strict=True):
        row(name, seconds(slow), seconds(fast), f"{slow / fast:.2f}×", note)


if __name__ == "__main__":
    work()
