"""Time courses as (times, clouds), and predictions of a left-out time that need no model."""

import numpy as np
import pandas as pd
import torch
from scipy.interpolate import CubicSpline

import driftbridge as db


def real(data, name):
    if name in ("eb5", "emt"):
        table = pd.read_csv(data / f"{name}.csv")
        time, x = table.pop("time" if name == "eb5" else "samples").values, table.values
    else:
        arrays = np.load(data / {"cite": "cite_pca50.npz", "eb50": "eb_pca100.npz"}[name])
        time, x = arrays["day" if name == "cite" else "sample_labels"], arrays["pcs"][:, :50]
    times = np.unique(time)
    return times.astype(float).tolist(), [torch.tensor(x[time == t]).float() for t in times]


def folds(times, clouds):
    """For each inner time: the rest, the place of the time before in them, and the held-out."""
    for k in range(1, len(times) - 1):
        yield times[:k] + times[k + 1 :], clouds[:k] + clouds[k + 1 :], k - 1, times[k], clouds[k]


def transported(times, clouds, place, t, seed=0):
    """Each row of the time before, along exact plans: on a straight line, and on a spline."""
    rows, generator = {place: torch.arange(len(clouds[place]))}, torch.Generator().manual_seed(seed)
    for k in [*range(place + 1, len(times)), *range(place - 1, -1, -1)]:
        known = k - 1 if k > place else k + 1
        i, j = db.sinkhorn(clouds[known], clouds[k], 0).pairs(seed=generator)
        rows[k] = torch.empty_like(j).scatter_(0, i, j)[rows[known]]
    states = torch.stack([clouds[k][rows[k]] for k in range(len(times))])
    share = (t - times[place]) / (times[place + 1] - times[place])
    spline = CubicSpline(times, states.numpy(), bc_type="natural")(t)
    return states[place].lerp(states[place + 1], share), torch.tensor(spline).float()
