"""Simulated courses on which no default was tuned: the energy distance to the true population in
the middle of every span, over that of exact transport on straight lines.
"""

import warnings
from itertools import pairwise

import numpy as np
import torch

import driftbridge as db
from benchmarks.common import heading, row, seconds, timed
from benchmarks.snapshots import transported
from driftbridge.metrics import energy_distance


def pendulum(x, t):
    return np.c_[x[:, 1], -np.sin(x[:, 0]) - 0.15 * x[:, 1]]


def van_der_pol(x, t):
    return np.c_[x[:, 1], (1 - x[:, 0] ** 2) * x[:, 1] - x[:, 0]]


def epidemic(x, t):
    caught = 0.15 * x[:, 0] * np.abs(x[:, 1])
    return np.c_[-caught, caught - 0.4 * x[:, 1], 0.4 * x[:, 1]]


def cascade(x, t):
    return np.c_[np.full(len(x), 3.0 * (t < 2)), x[:, :-1]] - x


def wells(x, t):
    return np.c_[x[:, :3] - x[:, :3] ** 3, 0.5 * x[:, :3] - 0.3 * x[:, 3:6], -x[:, 6:]]


PROBLEMS = {
    "Pendulum": (pendulum, [2, 0], 0.15, 0.08, [0, 3]),
    "Pendulum ": (pendulum, [2, 0], 0.15, 0.08, [0, 1.5, 3]),
    "Van der Pol": (van_der_pol, [1, 1], 0.2, 0.1, np.arange(20) * 0.7),
    "Epidemic": (epidemic, [9, 0.6, 0], 0.15, 0.08, [0, 1, 2.5, 4, 7, 12]),
    "Cascade, 12-D": (cascade, [0] * 12, 0.3, 0.3, [0, 2, 4, 6, 9]),
    "Eight wells, 20-D": (wells, [0] * 20, 0.2, 0.35, [0, 1, 2.5, 5]),
}


def population(drift, mean, spread, noise, t, random, n=1000):
    x = random.normal(mean, spread, (n, len(mean)))
    for step in range(round(t / 0.01)):
        x = x + drift(x, step * 0.01) * 0.01 + random.normal(0, noise * 0.1, x.shape)
    return torch.tensor(x).float()


def run(data):
    warnings.simplefilter("ignore", db.DriftbridgeWarning)
    heading("Simulated courses", "System", "Snapshots", "Splines", "`db.fit`", "It chose", "Fit")
    for name, (*system, times) in PROBLEMS.items():
        random, times = np.random.default_rng(0), [float(t) for t in times]
        clouds = [population(*system, t, random) for t in times]
        model, took = timed(lambda: db.fit(clouds, time=times, seed=0))  # noqa: B023
        errors = np.zeros(3)
        for place, t in enumerate((start + stop) / 2 for start, stop in pairwise(times)):
            near = slice(max(place - 3, 0), place + 5)
            guesses = transported(times[near], clouds[near], place - near.start, t)
            truth, made = population(*system, t, random), model.sample(1000, t, seed=0)
            errors += [energy_distance(x, truth) for x in (*guesses, made)]
        chose = [model.report["shape"], *(key for key in ("pull", "growth") if model.report[key])]
        ratios = (f"{error / errors[0]:.2f}" for error in errors[1:])
        row(name.strip(), len(times), *ratios, ", ".join(chose), seconds(took))
