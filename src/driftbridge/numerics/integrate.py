"""The one integrator, for dX = drift(X, t) dt + noise(t) dB, forward or backward in time.

Every method is an explicit Runge–Kutta tableau. Noise is additive, so each stage moves by its
share of one Brownian increment: Euler becomes Euler–Maruyama (weak order 1) and Heun becomes the
stochastic Heun scheme (weak order 2). A running integral ∫ rate(X, t) dt takes the same stages.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor

from driftbridge import checks
from driftbridge.errors import InputError, NumericalError
from driftbridge.numerics.cpu import fast_layers
from driftbridge.numerics.random import Seed, as_generator, normal_like
from driftbridge.numerics.tensors import Time, as_points, as_times, combine

MOST_STEPS = 1_000_000
MOST_ADAPTIVE_STEPS = 10_000

Function = Callable[[Tensor, Tensor], Tensor]
System = Callable[[Tensor, float], tuple[Tensor, ...]]
"""(x, t) to the drift, followed by the rate of the running integral if there is one."""


class Tableau(NamedTuple):
    """Butcher's table: the rows that place each stage, the weights, and the error's weights."""

    stages: tuple[tuple[float, ...], ...]
    weights: tuple[float, ...]
    error: tuple[float, ...] = ()


_FIFTH_ORDER = (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)
METHODS = {
    "euler": Tableau((), (1,)),
    "heun": Tableau(((1,),), (1 / 2, 1 / 2)),
    "rk4": Tableau(((1 / 2,), (0, 1 / 2), (0, 0, 1)), (1 / 6, 1 / 3, 1 / 3, 1 / 6)),
    # Dormand and Prince (1980), 5(4). Its last stage is the first of the next step.
    "adaptive": Tableau(
        (
            (1 / 5,),
            (3 / 40, 9 / 40),
            (44 / 45, -56 / 15, 32 / 9),
            (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
            (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
            _FIFTH_ORDER,
        ),
        (*_FIFTH_ORDER, 0),
        (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40),
    ),
}


@dataclass(frozen=True)
class Solution:
    """What `integrate` returns.

    Attributes:
        states: X at each requested time, `(time, batch, *event)`.
        integrals: ∫ running dt from the first time to each, `(time, batch, ...)` in float64, or
            None. The integral is signed: backward in time, dt is negative.
        calls: How often the drift was evaluated.
    """

    states: Tensor
    integrals: Tensor | None
    calls: int


def integrate(
    drift: Function,
    x: Any,
    times: Any = (0, 1),
    *,
    noise: float | Callable[[float], float] = 0,
    method: str | None = None,
    steps: int | None = None,
    tol: float = 1e-5,
    running: Function | None = None,
    pin: Function | None = None,
    seed: Seed = None,
) -> Solution:
    """Solve dX = drift(X, t) dt + noise(t) dB from `x` at `times[0]`. Gradients flow through.

    Args:
        drift: `(x, t)` to a tensor like `x`; t is a scalar tensor.
        x: The start, `(batch, *event)`.
        times: Where to record the state. Falling times run backward.
        noise: A number or a function of time.
        method: "euler", "heun", "rk4" or "adaptive". The default is "adaptive", or "heun" if
            there is noise or `steps` is given.
        steps: Equal steps over the whole span (100 by default); `times` split the ones they
            fall in.
        tol: For "adaptive": the error allowed in a step for the worst row, relative to the
            spread of the batch, so that it means the same in any units.
        running: `(x, t)` to `(batch, ...)`, integrated along each path.
        pin: `(x, t)` to the final state. It replaces the last step, for drifts that are singular
            at the last time.
        seed: For the noise.

    >>> solution = integrate(lambda x, t: -x, torch.ones(1, 1), (0, 1))
    >>> round(solution.states[-1].item(), 4)
    0.3679
    """
    x, times = as_points(x), as_times(times)
    schedule = noise if callable(noise) else None
    if not callable(noise) and (level := checks.number(noise, "noise", least=0)):
        schedule = lambda _: level  # noqa: E731
    method = choose_method(method, steps, noisy=schedule is not None)
    if method == "adaptive":
        grid = [] if pin is None else [times[-1] - 1e-3 * (times[-1] - times[0])]
    else:
        grid = np.linspace(times[0], times[-1], (steps or 100) + 1).tolist()

    def system(x: Tensor, t: float) -> tuple[Tensor, ...]:
        slope = call(drift, x, t, "drift")
        return (slope,) if running is None else (slope, call(running, x, t, "running", axes=1))

    return march(
        system,
        x,
        times,
        grid,
        method,
        tol=tol,
        noise=schedule,
        pin=None if pin is None else lambda x, t: call(pin, x, t, "pin"),
        generator=None if schedule is None else as_generator(seed, x.device),
    )


def choose_method(method: str | None, steps: int | None, *, noisy: bool) -> str:
    """The method to use, once it is checked against the other options."""
    if steps is not None:
        checks.count(steps, "steps", most=MOST_STEPS)
    fixed = noisy or steps is not None
    if method is None:
        return "heun" if fixed else "adaptive"
    if checks.choice(method, "method", METHODS) == "adaptive" and fixed:
        raise InputError("method='adaptive' takes neither noise nor steps; use 'heun' or 'euler'.")
    return method


def call(function: Function, x: Tensor, t: Time, name: str, axes: int | None = None) -> Tensor:
    """Call a user's function, and refuse a result whose first `axes` (all) are unlike x's."""
    value = function(x, torch.as_tensor(t, dtype=x.dtype, device=x.device))
    if not isinstance(value, Tensor) or value.shape[:axes] != x.shape[:axes]:
        got = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise InputError(
            f"{name} must return a tensor of shape {tuple(x.shape[:axes])}, not {got}."
        )
    return value.to(x.dtype)


def march(
    system: System,
    x: Tensor,
    times: Sequence[float],
    grid: Sequence[float],
    method: str,
    *,
    tol: float,
    noise: Callable[[float], float] | None = None,
    pin: Callable[[Tensor, float], Tensor] | None = None,
    generator: Generator | None = None,
) -> Solution:
    """The loop behind `integrate`: step through `grid` and `times`, and record at `times`."""
    stops = _merge(times, grid)
    walk = _Walk(system, x, times[0], METHODS[method], checks.number(tol, "tol", above=0))
    wanted, states, integrals = set(times), [x], []
    sums = x.new_empty(len(stops) - 1)  # read after the loop, so that a GPU is not kept waiting
    for index, stop in enumerate(stops[1:]):
        if pin is not None and stop == stops[-1]:
            walk.jump(stop, pin(walk.x, walk.t))
        elif method == "adaptive":
            walk.adapt(stop)
        else:
            kick = None
            if noise is not None and generator is not None:
                level = noise(walk.t if method == "euler" else (walk.t + stop) / 2)
                kick = normal_like(x, generator).mul_(level * math.sqrt(abs(stop - walk.t)))
            walk.accept(stop, *walk.attempt(stop, kick))
        sums[index] = walk.x.detach().sum()
        if stop in wanted:
            states.append(walk.x)
            integrals.append(walk.integral)
    if len(bad := (~sums.isfinite()).nonzero()):
        raise NumericalError(
            f"The state became infinite or NaN between t = {stops[int(bad[0])]:g} and "
            f"t = {stops[int(bad[0]) + 1]:g}. Check the drift there; if it is finite but stiff, "
            "take more steps, and if it is singular, stop earlier or pin the last step."
        )
    totals = [total for total in integrals if total is not None]
    running = torch.stack([torch.zeros_like(totals[0]), *totals]) if totals else None
    return Solution(torch.stack(states), running, walk.calls)


def _merge(times: Sequence[float], grid: Sequence[float]) -> list[float]:
    """`times`, and the points of `grid` between them, less those that only rounding sets apart."""
    fixed, extra = np.sort(times), np.asarray(grid, dtype=float)
    extra = extra[(extra > fixed[0]) & (extra < fixed[-1])]
    above = np.searchsorted(fixed, extra)
    gap = np.minimum(fixed[above] - extra, extra - fixed[above - 1])
    stops = np.union1d(fixed, extra[gap > 4 * np.spacing(np.abs(fixed).max())]).tolist()
    return stops if times[0] <= times[-1] else stops[::-1]


class _Walk:
    """A batch on its way: the state, the running integral and the adaptive step size."""

    def __init__(self, system: System, x: Tensor, t: float, tableau: Tableau, tol: float) -> None:
        self.system, self.tableau, self.tol = system, tableau, tol
        self.origin = self.x = x
        self.t, self.calls = t, 0
        self.integral: Tensor | None = None
        self.lost = torch.zeros_like(x)
        self.first: tuple[Tensor, ...] | None = None
        self.size: float | None = None

    def evaluate(self, x: Tensor, t: float) -> tuple[Tensor, ...]:
        self.calls += 1
        with fast_layers(x):
            return self.system(x, t)

    def attempt(
        self, stop: float, kick: Tensor | None = None
    ) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
        """The move that one step to `stop` would make, and the slopes at its stages."""
        h = stop - self.t
        self.first = self.first or self.evaluate(self.x, self.t)
        slopes = [self.first]

        def move(row: Sequence[float]) -> Tensor:
            total = combine([h * weight for weight in row], [slope[0] for slope in slopes])
            return total if kick is None else total.add(kick, alpha=sum(row))

        for row in self.tableau.stages:
            at = stop if sum(row) > 1 - 1e-9 else self.t + sum(row) * h  # never past the end
            slopes.append(self.evaluate(self.x + move(row), at))
        return move(self.tableau.weights), slopes

    def accept(self, stop: float, move: Tensor, slopes: list[tuple[Tensor, ...]]) -> None:
        # Kahan's summation: far from the origin, float32 would round small moves away.
        move = move + self.lost
        x = self.x + move
        self.lost = (move - (x - self.x)).detach()
        self._accumulate(stop, self.tableau.weights, slopes)
        self.x, self.t, self.first = x, stop, slopes[-1] if self.tableau.error else None

    def jump(self, stop: float, x: Tensor) -> None:
        if self.integral is not None or not self.calls:
            self._accumulate(stop, (1,), [self.first or self.evaluate(self.x, self.t)])
        self.x, self.t = x, stop

    def _accumulate(
        self, stop: float, weights: Sequence[float], slopes: list[tuple[Tensor, ...]]
    ) -> None:
        if len(slopes[0]) > 1:
            gain = combine(weights, [slope[1].double() for slope in slopes]) * (stop - self.t)
            self.integral = gain if self.integral is None else self.integral + gain

    def adapt(self, stop: float) -> None:
        """Reach `stop` in steps whose estimated error is within the tolerance."""
        size = self.size or abs(stop - self.t) / 8
        for _ in range(MOST_ADAPTIVE_STEPS):
            left = stop - self.t
            # Equal steps, so that none is wasted on a sliver before the stop.
            parts = math.ceil(abs(left) / size - 0.05)
            end = stop if parts <= 1 else self.t + left / parts
            h = abs(end - self.t)
            if h <= 1e-13 * max(abs(self.t), abs(left)):
                break
            move, slopes = self.attempt(end)
            excess = self._error(h, move, slopes) / self.tol
            proposal = h * min(max(0.9 * max(excess, 1e-10) ** -0.2, 0.2), 5)
            self.size = size = proposal if excess > 1 or parts > 1 else max(proposal, size)
            if excess <= 1:
                self.accept(end, move, slopes)
                if end == stop:
                    return
        raise NumericalError(
            f"The solution cannot be continued past t = {self.t:.6g}, where the largest state is "
            f"{self.x.abs().max():.3g}: the drift blows up, is NaN or is very stiff there. Stop "
            "before that time or bound the drift; if it is only stiff or rough, pass steps=."
        )

    @torch.no_grad()
    def _error(self, h: float, move: Tensor, slopes: list[tuple[Tensor, ...]]) -> float:
        """The worst row's error in a step, with each coordinate measured by its own spread."""
        weights = [h * weight for weight in self.tableau.error]
        x = self.x + move
        spread = (x - x.mean(0)).square().mean(0).sqrt()
        # A single row has no spread. The lesser of its size and its journey ignores an offset.
        fallback = torch.minimum(torch.maximum(x.abs(), move.abs()), (x - self.origin + move).abs())
        scale = torch.where(spread > 0, spread, fallback.amax(0))
        limits = torch.finfo(x.dtype)
        rounding = limits.eps / self.tol * (x.abs() + move.abs()).amax(0)
        scale = scale + 1e-3 * scale.mean() + rounding + limits.tiny
        error = combine(weights, [slope[0] for slope in slopes]) / scale
        worst = error.flatten(1).square().mean(1).max().sqrt()
        if len(slopes[0]) > 1:
            rates = [slope[1] for slope in slopes]
            size = abs(h) * rates[0].abs().max() + abs(h) * rates[-1].abs().max() + limits.tiny
            size = size if self.integral is None else size + self.integral.abs().max()
            worst = torch.maximum(worst, combine(weights, rates).abs().max() / size)
        return float(worst) if worst.isfinite() and x.sum().isfinite() else math.inf
