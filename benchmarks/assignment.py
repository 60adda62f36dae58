"""Optimal pairing of a minibatch, against POT as torchcfm calls it. The costs must agree."""

import math
from functools import partial

import numpy as np
import ot
import torch

import driftbridge as db
from benchmarks.common import clusters, fastest, heading, row


def peer(x, y):
    return ot.emd([], [], torch.cdist(x, y).square().numpy(), numItermax=10**9).argmax(0)


def run(data):
    heading("Minibatch assignment", "Data", "d", "Points", "POT", "driftbridge", "Ratio")
    for name, d in (
        ("clusters", 2),
        ("clusters", 50),
        ("Gaussian", 2),
        ("Gaussian", 50),
        ("clusters", 784),
    ):
        for n in (256, 512, 1024, 2048):
            x, y = clusters(n, n, d, seed=n)
            y = np.random.default_rng(0).normal(size=y.shape) if name == "Gaussian" else y
            x, y = torch.tensor(x).float(), torch.tensor(y).float()
            order, slow = fastest(partial(peer, x, y), budget=1, most=15)
            pairs, fast = fastest(db.Pairs(x, y).optimal, budget=1, most=15)
            costs = [float((start - y).double().square().sum()) for start in (pairs.x0, x[order])]
            if not math.isclose(*costs, rel_tol=1e-6):
                raise SystemExit(f"The costs differ: {costs}")
            row(
                name,
                d,
                f"{n:,}",
                f"{slow * 1e3:,.1f} ms",
                f"{fast * 1e3:,.1f} ms",
                f"{slow / fast:.1f}×",
            )
