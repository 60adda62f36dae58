"""References: the uncontrolled process that a bridge stays closest to.

All three are one Ornstein–Uhlenbeck process on a clock that runs at `pace(t)`:

    dX = −θ pace(t) X dt + σ √pace(t) dB.

From time s to time t, with τ = ∫ pace, its transition is N(r X, q I), where

    r = exp(−θτ),    q = σ² (1 − r²) / 2θ    (σ²τ when θ = 0).

Methods take floats or tensors of times.
"""

import math

import torch
from torch import Tensor

from driftbridge import checks
from driftbridge.errors import InputError
from driftbridge.numerics.tensors import Time, as_time, per_row


class Reference:
    """A linear reference. Subclasses set `sigma` and `theta`, and may change the clock."""

    sigma: float
    theta: float = 0.0

    def pace(self, t: Time) -> Time:
        """How fast the reference's own clock runs at time t."""
        return 1.0

    def elapsed(self, s: Time, t: Time) -> Time:
        """∫ pace from s to t."""
        return t - s

    def noise(self, t: Time) -> Time:
        """σ_t, the factor of dB."""
        return self.sigma * self.pace(t) ** 0.5

    def drift(self, x: Tensor, t: Time) -> Tensor:
        """f(x, t), shaped like x."""
        return x * per_row(-self.theta * self.pace(as_time(t, x)), x)

    def decay(self, s: Time, t: Time) -> Time:
        """r, the factor by which the mean shrinks from s to t."""
        return math.e ** (-self.theta * self.elapsed(s, t)) if self.theta else 1.0

    def unit_variance(self, s: Time, t: Time) -> Time:
        """q / σ². Bridges need ratios of q, which stay defined at σ = 0 in this form."""
        elapsed = self.elapsed(s, t)
        if not self.theta:
            return elapsed
        exponent = -2 * self.theta * elapsed
        lost = torch.expm1(exponent) if isinstance(exponent, Tensor) else math.expm1(exponent)
        return lost / (-2 * self.theta)

    def transition(self, s: float, t: float) -> tuple[float, float]:
        """(r, q) such that X_t given X_s is N(r X_s, q I)."""
        return float(self.decay(s, t)), self.sigma**2 * float(self.unit_variance(s, t))

    def check_span(self, start: float, stop: float) -> None:
        """Refuse times over which the reference is undefined or out of float64's range."""
        if min(float(self.pace(start)), float(self.pace(stop))) <= 0:
            raise InputError(f"{self} needs β > 0 at all times from {start:g} to {stop:g}.")
        if abs(self.theta * float(self.elapsed(start, stop))) > 150:
            raise InputError(
                f"{self} changes the state by more than e^150 from {start:g} to {stop:g}. "
                "Its rate is per unit of your clock: lower it, or shorten the times."
            )

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value:g}" for name, value in vars(self).items())
        return f"{type(self).__name__}({arguments})"

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))


class Brownian(Reference):
    """dX = σ dB, with σ in data units per √(time unit). σ = 0 is optimal transport."""

    def __init__(self, sigma: float = 1.0) -> None:
        self.sigma = checks.number(sigma, "sigma", least=0)


class OrnsteinUhlenbeck(Reference):
    """dX = −θ X dt + σ dB: noise, and a pull toward the origin."""

    def __init__(self, theta: float = 1.0, sigma: float = 1.0) -> None:
        self.theta = checks.number(theta, "theta")
        self.sigma = checks.number(sigma, "sigma", least=0)


class VariancePreserving(Reference):
    """dX = −½ β_t X dt + √β_t dB, with β linear from `beta_min` at t = 0 to `beta_max` at t = 1.

    The noising process of diffusion models (Song et al. 2021).
    """

    sigma, theta = 1.0, 0.5

    def __init__(self, beta_min: float = 0.1, beta_max: float = 20.0) -> None:
        self.beta_min = checks.number(beta_min, "beta_min", above=0)
        self.beta_max = checks.number(beta_max, "beta_max", above=0)

    def pace(self, t: Time) -> Time:
        return self.beta_min + (self.beta_max - self.beta_min) * t

    def elapsed(self, s: Time, t: Time) -> Time:
        return self.pace((s + t) / 2) * (t - s)
