"""Bridges with a known answer, and the score of Gushchin et al. (2023).

Their official parameters were not at hand, so the problems are regenerated from the recipe: the
source is N(0, I/4), and φ_T is five equal Gaussians with means on the sphere of radius 5.
"""

import torch

import driftbridge as db

CELLS = [(d, epsilon) for epsilon in (0.1, 1, 10) for d in (2, 16, 64, 128)]


class Benchmark:
    """One cell. Its formulas are written out here, apart from the library's own."""

    def __init__(self, d, epsilon, seed=0, rows=100_000):
        self.random = torch.Generator().manual_seed(1000 * seed + d)
        self.d, self.epsilon, self.reference = d, epsilon, db.Brownian(epsilon**0.5)
        self.means = 5 * torch.nn.functional.normalize(self.normal(5, d), dim=1)
        self.variance = 1 / 16 if epsilon < 10 else 0.225 if d == 2 else 0.01
        self.x0, self.x1 = self.source(rows).float(), self.draw(self.source(rows)).float()
        self.total = float(self.x1.var(0).sum())

    def normal(self, *shape):
        return torch.randn(shape, generator=self.random).double()

    def source(self, n):
        return self.normal(n, self.d) / 2

    def plan(self, x):
        """The weights of the five Gaussians, their pull on x, and their common variance."""
        total = self.variance + self.epsilon
        weights = (-torch.cdist(x, self.means).square() / (2 * total)).softmax(1)
        return weights, self.epsilon / total, self.variance * self.epsilon / total

    def draw(self, x):
        weights, pull, variance = self.plan(x)
        chosen = self.means[torch.multinomial(weights, 1, generator=self.random)[:, 0]]
        return x.lerp(chosen, pull) + variance**0.5 * self.normal(len(x), self.d)

    def moments(self, x):
        weights, pull, variance = self.plan(x)
        mean = weights @ self.means
        off = pull * (self.means - mean[:, None])
        return x.lerp(mean, pull), (weights[:, :, None] * off).mT @ off + variance * torch.eye(
            self.d
        )


def sample_moments(draw, x, draws=1000):
    ends = draw(x.repeat_interleave(draws, 0)).double().view(len(x), draws, -1)
    off = ends - ends.mean(1, keepdim=True)
    return ends.mean(1), off.mT @ off / (draws - 1)


def score(found, truth, total):
    """100 × the mean squared Bures–Wasserstein distance of the conditional laws, over `total`."""
    (m, a), (n, b) = found, truth
    root = torch.linalg.cholesky(b)
    overlap = torch.linalg.eigvalsh(root.mT @ a.double() @ root).clamp(min=0).sqrt().sum(1)
    squares = (m - n).square().sum(1) + (a + b).diagonal(0, 1, 2).sum(1) - 2 * overlap
    return 100 * float(squares.mean()) / total
