"""The one training loop: Adam with warm-up and linear decay, averaged weights, a held-out check."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from driftbridge import checks
from driftbridge.errors import InputError, NumericalError
from driftbridge.numerics.cpu import keep_heap
from driftbridge.numerics.progress import progress

MOST_STEPS = 100_000_000
CHECKS = 20
PATIENCE = 6
WARM_UP = 0.03
MEMORY = 0.05
"""The average covers about this share of the schedule, and at first a third of the steps so far."""


@dataclass(frozen=True)
class Training:
    """What `train` did.

    Attributes:
        steps: Steps taken; fewer than asked if the held-out loss kept rising.
        kept: The step whose averaged weights the module now holds.
        loss: The mean training loss just before the end.
        held_out: The held-out loss at `kept`, if there was a check.
    """

    steps: int
    kept: int
    loss: float
    held_out: float | None


def budget(rows: int) -> int:
    """Steps that suit a table of this many rows: more data can support more detail."""
    return min(max(round(20 * math.sqrt(rows)), 1000), 8000)


def train(
    module: nn.Module,
    loss: Callable[[], Tensor],
    steps: int = 2000,
    *,
    held_out: Callable[[], Tensor] | None = None,
    learning_rate: float = 3e-3,
    description: str = "Training",
) -> Training:
    """Minimise `loss()` over the parameters of `module`, and leave their average in it.

    Args:
        module: It is left in evaluation mode.
        loss: Draws a batch and returns a scalar.
        steps: The length of the schedule.
        held_out: Returns one loss for each held-out example, the same examples at every call.
            It is called 20 times. The latest weights within half a standard error of the best
            are kept, and training stops after six checks without such weights.
        learning_rate: At the peak.
        description: For the progress bar.
    """
    steps = checks.count(steps, "steps", most=MOST_STEPS)
    learning_rate = checks.number(learning_rate, "learning_rate", above=0)
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    if not weights:
        raise InputError("The module has no parameters to train.")
    keep_heap()
    optimiser, keeper = _Adam(weights), _Keeper(module, weights, held_out)
    every, total = math.ceil(steps / CHECKS), torch.zeros(())
    with progress(description, steps) as advance, torch.enable_grad():
        module.train()
        for step in range(1, steps + 1):
            value = loss()
            share = (step - 0.5) / steps
            optimiser.step(value, learning_rate * min(share / WARM_UP, (1 - share) / (1 - WARM_UP)))
            keeper.average(min(step / 3, MEMORY * steps))
            total = total + value.detach()
            advance()
            if step % every == 0 or step == steps:
                mean, total = float(total) / (step % every or every), torch.zeros(())
                if not math.isfinite(mean):
                    raise NumericalError(
                        f"The loss became {mean} by step {step}. Check the network and the data "
                        "for NaN, or lower learning_rate."
                    )
                if keeper.check(step) >= PATIENCE:
                    break
    module.eval().load_state_dict(keeper.state)
    return Training(step, keeper.step, mean, keeper.score)


class _Adam:
    """Torch's fused Adam as a function: building its optimiser class imports a compiler (1 s)."""

    def __init__(self, weights: list[nn.Parameter]) -> None:
        self.weights: list[Tensor] = list(weights)
        self.means = [torch.zeros_like(weight) for weight in weights]
        self.squares = [torch.zeros_like(weight) for weight in weights]
        self.counts = [torch.zeros((), dtype=torch.float32, device=w.device) for w in weights]

    def step(self, loss: Tensor, rate: float) -> None:
        found = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        with torch.no_grad():
            # The fused kernel reads memory in order, so layouts must agree.
            gradients = [
                g if g.stride() == w.stride() else torch.empty_like(w).copy_(g)
                for g, w in zip(found, self.weights, strict=True)
            ]
            length = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            adam(
                self.weights, gradients, self.means, self.squares, [], self.counts,
                fused=True, grad_scale=length.clamp(min=1).float(), amsgrad=False, maximize=False,
                beta1=0.9, beta2=0.99, lr=rate, weight_decay=0, eps=1e-8,
            )  # fmt: skip


class _Keeper:
    """The running average of the weights, and the state that the held-out check prefers."""

    def __init__(
        self, module: nn.Module, weights: list[nn.Parameter], held_out: Callable[[], Tensor] | None
    ) -> None:
        self.module, self.held_out = module, held_out
        self.live = [weight.detach() for weight in weights]
        self.mean = [weight.clone() for weight in self.live]
        self.best: Tensor | None = None
        self.score: float | None = None
        self.strikes = 0
        self.check(0)

    def average(self, span: float) -> None:
        torch._foreach_lerp_(self.mean, self.live, min(1, 1 / span))

    @torch.no_grad()
    def check(self, step: int) -> int:
        """Judge the averaged weights; return for how many checks in a row they were worse."""
        live = [weight.clone() for weight in self.live]
        torch._foreach_copy_(self.live, self.mean)
        self.module.eval()
        worse, score = 0.0, None
        if self.held_out is not None:
            losses = self.held_out().flatten().double()
            score = float(losses.mean())
            if not math.isfinite(score):
                raise NumericalError(
                    f"The held-out loss is {score} at step {step}. Check its data for NaN."
                )
            if self.best is None or score < self.best.mean():
                self.best = losses
            elif (change := losses - self.best).any():
                # Differences example by example are far less noisy than the losses themselves.
                worse = float(change.mean() / change.std(correction=0)) * math.sqrt(len(change))
        self.strikes += 1
        if worse <= 0.5:
            self.state = {name: value.clone() for name, value in self.module.state_dict().items()}
            self.step, self.score, self.strikes = step, score, 0
        torch._foreach_copy_(self.live, live)
        self.module.train()
        return self.strikes
