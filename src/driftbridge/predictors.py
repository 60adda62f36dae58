"""`Predictor`: a field that is a network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from driftbridge import checks
from driftbridge.couplings import Pairs
from driftbridge.errors import InputError
from driftbridge.fields import Interpolated
from driftbridge.interpolants import QUANTITIES, Interpolant, Line
from driftbridge.numerics.tensors import Time, per_row


class Examples(NamedTuple):
    """A regression problem in a network's own coordinates."""

    inputs: Tensor
    clock: Tensor
    truth: Tensor
    weights: Tensor


class Predictor(Interpolated):
    """A network that predicts one or more quantities of an interpolant.

    Args:
        network: Called as `network(x, t)`, where t is `(batch,)` and runs from 0 to 1 over the
            span. It returns a tensor like x, or one for each quantity, joined along axis 1.
        interpolant: By default the straight line.
        predicts: "velocity", "target", "source", "drift", "backward_drift" or "score", or several.
    """

    def __init__(
        self,
        network: nn.Module,
        interpolant: Interpolant | None = None,
        predicts: str | Sequence[str] = "velocity",
    ) -> None:
        names = [predicts] if isinstance(predicts, str) else predicts
        heads = [checks.choice(name, "predicts", QUANTITIES) for name in names]
        super().__init__(interpolant or Line(), heads)
        self.network = network

    def defined(self, head: str, t: Time) -> bool:
        return self.interpolant.bounded(head, t)  # else it was never trained there

    def predict(self, x: Tensor, t: Time, names: Sequence[str]) -> dict[str, Tensor]:
        output = self.run(x, self.clock(t, x))
        return dict(zip(self.heads, output.chunk(len(self.heads), 1), strict=True))

    def run(self, inputs: Tensor, clock: Tensor) -> Tensor:
        """The network's output, in the inputs' precision whatever the network's own."""
        dtype = next(self.network.parameters(), inputs).dtype
        clock = clock.double() if dtype == torch.float64 else clock.float()
        output = self.network(inputs.to(dtype), clock.expand(len(inputs)))
        shape = (len(inputs), len(self.heads) * inputs.shape[1], *inputs.shape[2:])
        if not isinstance(output, Tensor) or output.shape != shape:
            got = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
            raise InputError(f"The network must return a tensor of shape {shape}, not {got}.")
        return output.to(inputs.dtype)

    def clock(self, t: Time, x: Tensor) -> Tensor:
        """The time as the network sees it."""
        share = (t - self.times[0]) / (self.times[1] - self.times[0])
        return torch.as_tensor(share, dtype=torch.float64, device=x.device)

    def ends(self, pairs: Pairs) -> tuple[Tensor, Tensor]:
        """The pairs, in the coordinates that `examples` works in."""
        return pairs.x0, pairs.x1

    def examples(self, x: Tensor, t: Tensor, truths: Sequence[Tensor]) -> Examples:
        """The regression of each head on its target, evening out noise that swells at the ends."""
        table, weights = self.interpolant.table(t), []
        for head, truth in zip(self.heads, truths, strict=True):
            swell = table[head][2] ** 2 / -table["state"][2] if self.reference.sigma else 0 * t
            weights.append(torch.ones_like(truth) / per_row(1 + swell, truth))
        return Examples(x, self.clock(t, x), torch.cat(list(truths), 1), torch.cat(weights, 1))
