"""Couplings: supplies of (source, target) pairs to learn from."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Generator, Tensor

from driftbridge.errors import InputError
from driftbridge.marginals import Normal, Points
from driftbridge.numerics.plans import Plan
from driftbridge.numerics.random import Seed, permutation, resample
from driftbridge.numerics.tensors import as_state, same_event

DRAWS = 32
"""Pairs drawn from a plan for each point, up to `MOST_PAIRS` in all."""
MOST_PAIRS = 2**19


class Pairs:
    """A batch in which row i of `x0` goes to row i of `x1`.

    Attributes:
        noise: The law of `x0`, if it is Gaussian and independent of `x1`.
    """

    def __init__(self, x0: Any, x1: Any, noise: Normal | None = None) -> None:
        x0, x1 = as_state(x0, "x0"), as_state(x1, "x1")
        same_event(x0, x1)
        if len(x0) != len(x1):
            raise InputError(f"Pairs need equal counts of rows, but have {len(x0)} and {len(x1)}.")
        dtype = torch.promote_types(x0.dtype, x1.dtype)
        self.x0, self.x1, self.noise = x0.to(dtype), x1.to(dtype), noise

    @classmethod
    def from_noise(cls, x1: Any, noise: Normal | None = None, seed: Seed = None) -> "Pairs":
        """Each row of `x1` with its own draw of `noise`, by default standard normal."""
        x1 = as_state(x1, "x1")
        noise = noise or Normal.standard(x1.shape[1:], x1.device)
        return cls(noise.sample(len(x1), seed), x1, noise)


@dataclass(frozen=True)
class Coupling:
    """Pairs (source[rows[k]], target[columns[k]]), or independent noise in place of the source."""

    source: Tensor | Normal
    target: Tensor
    rows: Tensor
    columns: Tensor

    @classmethod
    def of_rows(cls, source: Tensor | Normal, target: Points, generator: Generator) -> "Coupling":
        """Row i with row i, or with fresh noise."""
        weights, index = target.weights, torch.arange(len(target.x), device=target.x.device)
        if weights.min() != weights.max():
            index = resample(weights, max(MOST_PAIRS, len(index)), generator)
        return cls(source, target.x, index, index)

    @classmethod
    def of_plan(cls, x0: Tensor, x1: Tensor, plan: Plan, generator: Generator) -> "Coupling":
        """Pairs drawn once from a plan between the rows of x0 and x1."""
        n = max(len(x0), len(x1))
        return cls(x0, x1, *plan.pairs(n * max(1, min(DRAWS, MOST_PAIRS // n)), generator))

    def __len__(self) -> int:
        return len(self.columns)

    def take(self, index: Tensor, generator: Generator) -> Pairs:
        """The pairs at `index`."""
        x1 = self.target[self.columns[index]]
        if isinstance(self.source, Normal):
            return Pairs.from_noise(x1, self.source, generator)
        return Pairs(self.source[self.rows[index]], x1)

    def draw(self, n: int, generator: Generator) -> Pairs:
        """n pairs at random."""
        index = torch.randint(len(self), (n,), generator=generator, device=generator.device)
        return self.take(index, generator)

    def split(self, n: int, generator: Generator) -> tuple["Coupling", "Coupling"] | None:
        """The pairs to train on, and n held-out ones that share no point with them.

        Both come from the one plan, since a plan solved on a few points alone would be biased.
        None if a few heavy points would take much of the mass with them.
        """
        held = permutation(len(self), generator)[:n]
        shared = torch.isin(self.rows, self.rows[held]) | torch.isin(
            self.columns, self.columns[held]
        )
        if shared.double().mean() > 0.4:
            return None
        rest, out = (
            replace(self, rows=self.rows[k], columns=self.columns[k]) for k in (~shared, held)
        )
        return rest, out
