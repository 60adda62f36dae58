"""Timing, tables and the problems that several benchmarks share."""

import subprocess
import sys
import time
from itertools import pairwise

import numpy as np
from torch import nn


def timed(work):
    """The result of `work()` and the seconds it took."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def fastest(work, budget=3.0, most=15):
    """The result and the least time of up to `most` runs, repeating while `budget` seconds last."""
    result, first = timed(work)
    times = [first]
    while len(times) < most and sum(times) < budget:
        times.append(timed(work)[1])
    return result, min(times)


# Linux hands a parent's peak on to its child, so a small process stands between.
_WATCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=-3);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def command(arguments, folder):
    """The seconds and the peak gigabytes of one Python process."""
    words = [sys.executable, "-c", _WATCHER, sys.executable, *arguments]
    found, took = timed(
        lambda: subprocess.run(words, cwd=folder, check=True, stdout=subprocess.PIPE)
    )
    return took, int(found.stdout) * 1024 / 1e9


def heading(title, *columns):
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def seconds(value):
    return f"{value:.3g} s"


def clusters(n, m, d, seed=0):
    """N(0, I), and four clusters of deviation 0.5 whose centres are 3·N(0, I)."""
    random = np.random.default_rng(seed)
    centres = 3 * random.normal(size=(4, d))
    return random.normal(size=(n, d)), centres[random.integers(4, size=m)] + random.normal(
        0, 0.5, (m, d)
    )


def mean_cost(x, y):
    """The mean of ½|x − y|² over all pairs."""
    return float(x.var(0).sum() + y.var(0).sum() + ((x.mean(0) - y.mean(0)) ** 2).sum()) / 2


def real_snapshots(data):
    """Named pairs of consecutive snapshots, if the folder of real data was given."""
    if data is None:
        return {}
    eb = np.loadtxt(data / "eb5.csv", delimiter=",", skiprows=1)
    cite = np.load(data / "cite_pca50.npz")
    return {
        "embryoid bodies, times 1 and 2": [eb[eb[:, 0] == time, 1:] for time in (1, 2)],
        "CITE-seq, days 2 and 3": [cite["pcs"][cite["day"] == day].astype(float) for day in (2, 3)],
    }


def perceptron(*sizes, activation=nn.SiLU):
    layers = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])
