"""Distances between samples."""

from typing import Any

import torch
from torch import Tensor

from driftbridge.numerics.kernels import BLOCK
from driftbridge.numerics.plans import sinkhorn
from driftbridge.numerics.tensors import as_points, same_event


def energy_distance(x: Any, y: Any) -> float:
    """2 E|X − Y| − E|X − X′| − E|Y − Y′| between two samples, in their units (Székely and Rizzo).

    It is 0 only if the samples are the same. Two independent samples of one distribution give
    `energy_floor` on average.
    """
    x, y = as_points(x, "x"), as_points(y, "y")
    same_event(x, y, "x and y")
    return max(2 * _mean_distance(x, y) - _mean_distance(x, x) - _mean_distance(y, y), 0.0)


def energy_floor(x: Any, n: int) -> float:
    """The mean energy distance between x and n fresh draws from the distribution behind it."""
    x = as_points(x, "x")
    return _mean_distance(x, x) * len(x) / max(len(x) - 1, 1) * (1 / len(x) + 1 / n)


def wasserstein(x: Any, y: Any) -> float:
    """The exact 2-Wasserstein distance between two samples."""
    return (2 * sinkhorn(x, y, 0).cost()) ** 0.5


def _mean_distance(x: Tensor, y: Tensor) -> float:
    origin = y[0].flatten().double()
    x, y = x.detach().flatten(1) - origin, y.detach().flatten(1) - origin
    total = sum(torch.cdist(rows, y).sum() for rows in x.split(max(1, BLOCK // 4 // len(y))))
    return float(total) / (len(x) * len(y))
