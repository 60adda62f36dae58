"""A control problem's mechanics, which its paths obey as the noise vanishes.

    L = ½|σ⁻¹(ẋ − f)|² + running,    p = (σσ′)⁻¹(ẋ − f),    H = p·f + ½|σ′p|² − running,
    ẋ = ∂H/∂p = f + σσ′p,    ṗ = −∂H/∂x = −(∇f)′p + ∇running.

A free end also needs p = −∇terminal there. The action ∫L dt + terminal is that of Freidlin and
Wentzell; Onsager and Machlup's would add ½∇·f.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.polynomial import legendre
from torch import Tensor

from driftbridge import checks
from driftbridge.costs import Cost
from driftbridge.errors import InputError, warn
from driftbridge.numerics.integrate import integrate
from driftbridge.numerics.minimise import minimise
from driftbridge.numerics.random import Seed, as_generator, normal_like
from driftbridge.numerics.tensors import as_points, as_real, as_span, as_state, as_times
from driftbridge.references import Reference, as_reference

DEGREES = (8, 16, 32, 64, 128)
SETTLED = 1e-9


class Mechanics:
    """The Lagrangian and Hamiltonian of a reference and a cost. States are `(batch, d)`; t is one time."""

    def __init__(self, reference: Reference, cost: Cost | None = None) -> None:
        if not (isinstance(reference, Reference) and reference.sigma):
            raise InputError(
                f"reference must have noise, like db.Brownian(0.5); got {reference!r}."
            )
        if not (cost is None or isinstance(cost, Cost)):
            raise InputError(f"cost must be db.Cost(running=…, terminal=…), not {cost!r}.")
        self.reference, self.cost = reference, cost or Cost()

    def control(self, x: Any, velocity: Any, t: float) -> Tensor:
        """u = σ⁻¹(ẋ − f), the push that gives this velocity."""
        x, matrix = as_state(x), self.reference.matrix
        if matrix is not None and torch.linalg.matrix_rank(matrix) < len(matrix):
            raise InputError("A path has an action only if the noise reaches every coordinate.")
        return self.reference.unspread(
            as_state(velocity) - self.reference.drift(x, t)
        ) / self.reference.noise(t)

    def lagrangian(self, x: Any, velocity: Any, t: float) -> Tensor:
        """L, `(batch,)`."""
        return self.control(x, velocity, t).square().sum(1) / 2 + self.cost.rate(as_state(x), t)

    def momentum(self, x: Any, velocity: Any, t: float) -> Tensor:
        """p = ∂L/∂ẋ."""
        u, matrix = self.control(x, velocity, t) / self.reference.noise(t), self.reference.matrix
        return u if matrix is None else u @ matrix.pinverse().to(u)

    def hamiltonian(self, x: Any, p: Any, t: float) -> Tensor:
        """H, `(batch,)`. It is constant along a motion if nothing depends on the time."""
        x, p = as_state(x), as_state(p, "p")
        u = self.reference.noise(t) * self.reference.gather(p)
        return (
            (p * self.reference.drift(x, t)).sum(1) + u.square().sum(1) / 2 - self.cost.rate(x, t)
        )

    def canonical(self, x: Any, p: Any, t: float) -> tuple[Tensor, Tensor]:
        """(ẋ, ṗ)."""
        with torch.inference_mode(False), torch.enable_grad():
            x, p = (as_state(each).detach().clone().requires_grad_() for each in (x, p))
            dx, dp = torch.autograd.grad(
                self.hamiltonian(x, p, t).sum(), (x, p), materialize_grads=True
            )
        return dp, -dx

    def flow(
        self, x: Any, p: Any, times: Any = (0, 1), *, steps: int = 200
    ) -> tuple[Tensor, Tensor]:
        """x and p at each of `times`, by symplectic steps, under which H does not drift."""
        both = torch.cat([as_points(x), as_points(p, "p")], 1)
        solution = integrate(
            lambda z, t: torch.cat(self.canonical(*z.chunk(2, 1), float(t)), 1),
            both,
            times,
            method="midpoint",
            steps=steps,
        )  # type: ignore[call-arg]
        x, p = solution.states.chunk(2, 2)
        return x, p

    def action(self, paths: Any, times: Any) -> Tensor:
        """∫L dt + terminal for paths `(time, batch, d)` that are straight between `times`."""
        paths, times = as_real(paths, "paths"), as_times(times)
        if paths.ndim != 3 or len(paths) != len(times):
            raise InputError(
                f"paths must have shape ({len(times)}, batch, d), not {tuple(paths.shape)}."
            )
        total = self.cost.final(paths[-1], times[-1])
        for x, y, s, t in zip(paths, paths[1:], times, times[1:], strict=False):
            total = total + (t - s) * self.lagrangian((x + y) / 2, (y - x) / (t - s), (s + t) / 2)
        return total


@dataclass(frozen=True)
class LeastAction:
    """A path of least action.

    Attributes:
        action: ∫L dt + terminal.
        error: How much that changed when the path's degree was last doubled.
        at: From times to the states there and their momenta, each `(time, d)`.
    """

    action: float
    error: float
    at: Callable[[Any], tuple[Tensor, Tensor]]


def least_action(
    reference: Reference,
    cost: Cost | None,
    start: Any,
    times: Any = (0, 1),
    *,
    end: Any = None,
    tries: int = 4,
    seed: Seed = 0,
) -> LeastAction:
    """The path of least action from `start`, to `end` or with a free end.

    The velocity is a Legendre series, in which the kinetic energy is a plain sum of squares. Its
    degree doubles until the action settles. The drift and the costs must be differentiable.

    Args:
        tries: Random bends of the straight line to search from. The least minimum is returned,
            and may still be a local one.
    """
    first, last = span = as_span(times)
    mechanics = Mechanics(as_reference(reference, span, "least_action", matrix=True), cost)
    x0, x1 = (
        as_points(as_real(x, "start and end").double().view(1, -1))
        for x in (start, start if end is None else end)
    )
    if x0.shape != x1.shape:
        raise InputError(f"start has {x0.shape[1]} numbers, and end has {x1.shape[1]}.")
    unit, d = reference.added(*span) ** 0.5, x0.shape[1]

    def curve(terms: Tensor, t: np.ndarray) -> tuple[Tensor, Tensor]:
        """States and velocities `(time, tries, d)`. Only the constant term moves the end."""
        z, sizes = 2 * (t - first) / (last - first) - 1, np.sqrt(2 * np.arange(len(terms)) + 1)
        sizes[0] = end is None
        slopes = legendre.legvander(z, len(terms) - 1) * sizes
        rises = legendre.legvander(z, len(terms)) @ legendre.legint(np.diag(sizes), lbnd=-1) / 2
        moves, speeds = (
            torch.tensordot(
                x0.new_tensor(basis),
                unit
                * reference.spread(
                    terms.flatten(0, 1), terms.new_empty(terms.shape[:2].numel(), d)
                ).view(*terms.shape[:2], d),
                1,
            )
            for basis in (rises, slopes)
        )
        return x0 + x0.new_tensor((1 + z) / 2)[:, None, None] * (x1 - x0) + moves, (
            x1 - x0 + speeds
        ) / (last - first)

    def actions(terms: Tensor) -> Tensor:
        nodes, weights = legendre.leggauss(len(terms) + max(16, len(terms) // 2))
        t = np.r_[first + (last - first) * (1 + nodes) / 2, last]
        states, velocities = curve(terms, t)
        rates = torch.stack(
            [
                mechanics.lagrangian(*each)
                for each in zip(states, velocities, t[:-1].tolist(), strict=False)
            ]
        )
        return (last - first) / 2 * x0.new_tensor(weights) @ rates + mechanics.cost.final(
            states[-1], last
        )

    size = d if reference.matrix is None else reference.matrix.shape[1]
    like = x0.new_empty(DEGREES[0], checks.count(tries, "tries", most=1024), size)
    bend = float((x1 - x0).norm()) / unit + 1
    terms = (
        bend
        * normal_like(like, as_generator(seed, x0.device))
        * torch.linspace(1e-3, 0.5, like.shape[1]).to(x0)[:, None]
    )
    terms, action, error = (
        terms / (1 + torch.arange(len(terms)).to(x0))[:, None, None],
        math.inf,
        math.inf,
    )
    if not (finite := actions(terms).isfinite()).any():
        raise InputError(
            "The action is infinite on every first guess. least_action follows gradients, so give "
            "an obstacle a steep but finite cost."
        )
    terms = terms[:, finite]
    for degree in DEGREES:
        terms = torch.nn.functional.pad(terms, (0, 0, 0, 0, 0, degree - len(terms)))
        gain = (1e-7 if terms.shape[1] > 1 else 1e-16) * (1 + float(actions(terms).abs().min()))
        point = minimise(
            lambda point, shape=terms.shape: actions(point.view(shape)).sum(),
            terms.flatten(),
            gain,
            600,
        )[0]  # type: ignore[misc]
        found = actions(terms := point.view(terms.shape))
        error, action = abs(action - float(found.min())), float(found.min())
        if terms.shape[1] == 1 and error <= SETTLED * (1 + abs(action)):
            break
        terms = terms if degree == DEGREES[0] else terms[:, [int(found.argmin())]]
    if error > 1e-4 * (1 + abs(action)):
        warn(
            f"The action still changed by {error:.2g} at degree {degree}. The drift or the cost may not be smooth."
        )

    def at(times: Any) -> tuple[Tensor, Tensor]:
        t = np.atleast_1d(np.asarray(times, dtype=float))
        if not (first <= t.min() <= t.max() <= last):
            raise InputError(
                f"The path runs from {first:g} to {last:g}, and times must lie within."
            )
        states, velocities = curve(terms, t)
        momenta = [
            mechanics.momentum(*each) for each in zip(states, velocities, t.tolist(), strict=True)
        ]
        return states[:, 0], torch.cat(momenta)

    return LeastAction(action, error, at)
