"""Moments and functions of symmetric matrices."""

from collections.abc import Callable

import torch
from torch import Tensor


def covariance(x: Tensor, y: Tensor | None = None) -> Tensor:
    """Cov(x, y) of paired rows, `(d, d)` in float64; Cov(x, x) if y is left out."""
    x = centred(x)
    return x.T @ (x if y is None else centred(y)) / len(x)


def centred(x: Tensor) -> Tensor:
    """Rows flattened, in float64, less their mean."""
    x = x.flatten(1).to(torch.float64, copy=True)
    return x.sub_(x.mean(0))


def spectral(matrix: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function` of a positive semi-definite matrix, applied to its eigenvalues."""
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
    return vectors * function(values.clamp(min=0)) @ vectors.T
