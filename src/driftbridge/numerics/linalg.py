"""Matrix products, moments and functions of symmetric matrices."""

from collections.abc import Callable

import torch
from torch import Tensor

_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias.

    Without gradients, large float32 products go to oneDNN, by the operator that torch.compile
    uses. On AMD processors that is twice as fast as torch's default BLAS.
    """
    large = x.numel() * len(weight) >= 2**20
    if _ONEDNN and large and x.is_cpu and x.dtype == torch.float32 and not torch.is_grad_enabled():
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)


def covariance(x: Tensor, y: Tensor | None = None) -> Tensor:
    """Cov(x, y) of paired rows, `(d, d)` in float64; Cov(x, x) if y is left out."""
    x = centred(x)
    return x.T @ (x if y is None else centred(y)) / len(x)


def centred(x: Tensor) -> Tensor:
    """Rows flattened, in float64, less their mean."""
    x = x.flatten(1).double()
    return x - x.mean(0)


def spectral(matrix: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function` of a positive semi-definite matrix, applied to its eigenvalues."""
    values, vectors = torch.linalg.eigh((matrix + matrix.T) / 2)
    return vectors * function(values.clamp(min=0)) @ vectors.T
