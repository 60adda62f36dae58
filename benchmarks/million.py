"""`driftbridge fit` on a million Gaussian points a side, as a whole process from npy files.

The error is that of the cross-covariance on 200,000 unseen rows, against the closed form.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

import driftbridge as db
from benchmarks.common import command, heading, row, seconds
from driftbridge.numerics.linalg import covariance


def normal(d, random):
    axes = np.linalg.qr(random.normal(size=(d, d)))[0]
    return db.Normal(random.normal(size=d), axes * random.uniform(0.5, 2, d) @ axes.T)


def run(data):
    heading("A million points a side", "d", "Time", "Peak memory", "Error", "Rows fitted")
    for d in (2, 50):
        random = np.random.default_rng(d)
        ends = normal(d, random), normal(d, random)
        with tempfile.TemporaryDirectory() as folder:
            for seed, (name, end) in enumerate(zip("ab", ends, strict=True)):
                np.save(Path(folder, f"{name}.npy"), end.sample(10**6, seed).float().numpy())
            took, peak = command(
                ["-m", "driftbridge", "fit", "a.npy", "b.npy", "-o", "run"], folder
            )
            model = db.load(Path(folder, "run"))
        x, span = ends[0].sample(200_000, 2), model.report["spans"][0]
        exact = db.solvers.gaussian(*ends, db.Brownian(model.report["sigma"]))
        # The same rows under the exact bridge, so that their own sampling error cancels.
        made, truth = (covariance(x, each.transport(x, seed=0)) for each in (model, exact))
        miss = torch.linalg.norm(made - truth) / torch.linalg.norm(truth)
        row(
            d,
            seconds(took),
            f"{peak:.2f} GB",
            f"{miss:.1%}",
            f"{span['solver']}, {span['rows'][0]:,}" if "rows" in span else span["solver"],
        )
