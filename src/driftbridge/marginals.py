"""Marginals: distributions to sample from."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from driftbridge import checks
from driftbridge.errors import InputError
from driftbridge.numerics.random import Seed, as_generator, normal_like, resample
from driftbridge.numerics.tensors import as_points, as_real, as_state, as_weights, same_event


class Marginal(Protocol):
    """Anything that can be sampled."""

    def sample(self, n: int, seed: Seed = None) -> Tensor:
        """n draws, `(n, *event)`."""
        ...


class Normal:
    """N(mean, cov).

    Args:
        mean: Of the event's shape.
        cov: A number, variances shaped like `mean`, or a matrix over the flattened event.
    """

    def __init__(self, mean: Any, cov: Any = 1.0) -> None:
        self.mean = torch.atleast_1d(as_real(mean, "mean"))
        self.cov = as_real(cov, "cov").to(self.mean)
        size = self.mean.numel()
        if not (self.mean.isfinite().all() and self.cov.isfinite().all()):
            raise InputError("mean and cov must be finite.")
        self._diagonal = self.cov.ndim == 0 or self.cov.shape == self.mean.shape
        if self._diagonal:
            self._root = self.cov.expand(self.mean.shape).flatten().sqrt()
            definite = bool((self._root > 0).all())
        elif self.cov.shape == (size, size):
            if (self.cov - self.cov.T).abs().max() > 1e-5 * self.cov.abs().max():
                raise InputError("cov must be symmetric.")
            root, failed = torch.linalg.cholesky_ex(self.cov.double())
            self._root, definite = root.to(self.mean), not failed
        else:
            raise InputError(
                f"cov must be a number or have shape {tuple(self.mean.shape)} or "
                f"{(size, size)}, not {tuple(self.cov.shape)}."
            )
        if not definite:
            raise InputError(
                "cov must be positive definite. Drop constant or dependent coordinates, "
                "or add a small number to its diagonal."
            )

    @classmethod
    def standard(cls, shape: int | Sequence[int], device: torch.device | None = None) -> "Normal":
        """N(0, I) over events of the given shape."""
        return cls(torch.zeros(shape, device=device))

    def matrix(self) -> Tensor:
        """The covariance of the flattened event, `(d, d)` in float64."""
        cov = self.cov.double()
        return cov.expand(self.mean.shape).flatten().diag() if self._diagonal else cov

    def variances(self) -> Tensor:
        """The variance of each coordinate, `(d,)`."""
        return self._root.square() if self._diagonal else self.cov.diagonal()

    def whiten(self, x: Tensor) -> Tensor:
        """Rows, flattened, in coordinates where this distribution is standard normal."""
        same_event(x, self.mean[None], "x and the distribution")
        z = (x - self.mean).flatten(1)
        root = self._root.to(z)
        return (
            z / root if self._diagonal else torch.linalg.solve_triangular(root, z.T, upper=False).T
        )

    def sample(self, n: int, seed: Seed = None) -> Tensor:
        """n draws, `(n, *event)`."""
        like = self.mean.flatten().expand(checks.count(n, "n"), -1)
        z = normal_like(like, as_generator(seed, like.device))
        z = z * self._root if self._diagonal else z @ self._root.T
        return self.mean + z.view(n, *self.mean.shape)

    def log_prob(self, x: Any) -> Tensor:
        """The log-density at each row, `(batch,)`."""
        z, root = self.whiten(as_state(x)), self._root if self._diagonal else self._root.diagonal()
        return -(z.square() + math.log(2 * math.pi)).sum(1) / 2 - root.log().sum()


class Points:
    """An empirical distribution: the rows of `x`, with `weights` that are normalised to total 1."""

    def __init__(self, x: Any, weights: Any = None) -> None:
        self.x = as_points(x).detach()
        self.weights = as_weights(weights, self.x)

    def sample(self, n: int, seed: Seed = None) -> Tensor:
        """n rows in random order, each as near its expected count as stratifying allows."""
        generator = as_generator(seed, self.x.device)
        return self.x[resample(self.weights, checks.count(n, "n"), generator)]


def as_cloud(value: Any, name: str) -> Points:
    """`value` as `Points`, with errors that call it `name`."""
    return value if isinstance(value, Points) else Points(as_points(value, name))
