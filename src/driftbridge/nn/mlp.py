"""A residual multilayer perceptron, for tables."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from driftbridge import checks

WAVES = 8
STEEP = 3.0


class MLP(nn.Module):
    """Residual blocks, with time entering as polynomials that also gate the input and the output.

    It starts as the zero function.

    Args:
        features: Numbers in one state.
        heads: Quantities to predict; the output is `(batch, heads · features)` for a table.
        width: Of the hidden layers.
        depth: Blocks, of two layers each.
    """

    def __init__(self, features: int, heads: int = 1, width: int = 128, depth: int = 2) -> None:
        super().__init__()
        self.features, self.heads = checks.count(features, "features"), checks.count(heads, "heads")
        self.width = checks.count(width, "width", most=2**15)
        self.depth = checks.count(depth, "depth", most=256)
        outputs = heads * features
        self.first, self.last = nn.Linear(features + WAVES, width), nn.Linear(width, outputs)
        self.inner = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.outer = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.gates = nn.Linear(WAVES, width + 2 * outputs, bias=False)
        for weight in (*self.last.parameters(), self.gates.weight):
            nn.init.zeros_(weight)
        self.first.weight.data[:, :features] *= 2  # enough to reach the activation's bend

    @torch.no_grad()
    def aim(self, directions: Tensor) -> None:
        """Point part of the first layer along unit `directions`, with bends across the data.

        Once the Gaussian part is taken out, a split along one of many axes gives random
        features almost no gradient, and training can stall for longer than its whole budget.
        """
        units = torch.arange(min(self.width // 2, 32 * len(directions)), device=directions.device)
        signs = torch.randn(len(units), 1, device=directions.device).sign()
        self.first.weight[units, : self.features] = (
            STEEP * signs * directions[units % len(directions)]
        )
        self.first.bias[: len(units)].uniform_(-1.5 * STEEP, 1.5 * STEEP)

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        """x is `(batch, *event)` and t is `(batch,)`; heads are stacked along axis 1."""
        flat, outputs = x.flatten(1), self.heads * self.features
        # Sampling expands one time over the batch, and its gates are then needed only once.
        t = t[:1] if t.stride(0) == 0 and not t.requires_grad else t
        # Chebyshev polynomials resolve the ends of the span, where the fine detail forms.
        waves = torch.cos(torch.acos(1.98 * t[:, None] - 0.99) * torch.arange(WAVES).to(t))
        early, late, skip = self.gates(waves).split([self.width, outputs, outputs], 1)
        hidden = self.first(torch.cat([flat, waves.expand(len(x), -1)], 1)) * (1 + early)
        for inner, outer in zip(self.inner, self.outer, strict=True):
            hidden = hidden + outer(silu(inner(silu(hidden))))
        result = torch.addcmul(skip * flat.repeat(1, self.heads), self.last(silu(hidden)), 1 + late)
        return result.view(len(x), -1, *x.shape[2:])
