"""The optimal one-to-one pairing of two batches, fast enough to run in every training step."""

import math

import torch
from torch import Tensor

from driftbridge.numerics.cpu import linear

SMALL = 64
ROUNDS = 12
LEVELS = (0.1, 0.025, 0.006, 0.0016)
"""Of the regulariser, in deviations of the gain."""


@torch.no_grad()
def assign(x: Tensor, y: Tensor) -> Tensor:
    """The permutation p that minimises Σ |x_i − y_p(i)|².

    Taking duals off the costs leaves the optimum where it is, but makes SciPy's augmenting paths
    short. So a few rough Sinkhorn steps come first; their accuracy affects only the time.
    """
    from scipy.optimize import linear_sum_assignment

    x, y = ((z - z.mean(0)).flatten(1) for z in (x, y))
    # Scaled, so that float32 products neither overflow nor vanish in any units.
    x, y = (z.div_(z.abs().max().clamp(min=1e-37)) for z in (x, y))
    gain = linear(x, y).double()
    if len(x) > SMALL and (spread := float(gain[:SMALL].std())) > 0:
        gain.div_(spread)
        gain.add_(_column_duals(gain.float(), y.norm(dim=1).square(), x.shape[1]))
    return torch.from_numpy(linear_sum_assignment(gain.neg_().cpu().numpy())[1]).to(x.device)


def _column_duals(gain: Tensor, squares: Tensor, dimension: int) -> Tensor:
    duals = (squares * (-math.sqrt(dimension) / 2 / squares.mean())).float()  # right for Gaussians
    kernel = torch.empty_like(gain)
    for level in LEVELS:
        torch.add(gain, duals, out=kernel).sub_(kernel.amax(1, keepdim=True))
        kernel.mul_(1 / level).clamp_(min=-40).exp2_()
        scaling = torch.ones_like(duals)
        for _ in range(ROUNDS):
            scaling = ((kernel @ scaling).reciprocal_() @ kernel).reciprocal_()
        duals += level * scaling.log2().nan_to_num_(0, 0, 0)
    return duals
