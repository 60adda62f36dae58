"""`Process`: what every solver returns, and how it is simulated.

A process moves by dX = drift dt + σ_t dB, and backward in time by its backward drift; the two
are velocity ± (σ²/2)·score. Without noise both are the velocity.

The ends of a span follow one policy. A field is never evaluated where it is singular: such a
start is moved just inside the span, and such a stop is reached by a pinned last step, a jump to
the field's own prediction of that end.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Generator, Tensor

from driftbridge import checks
from driftbridge.errors import InputError, MissingQuantityError
from driftbridge.fields import Field, Piecewise, Solved
from driftbridge.interpolants import Pinned, within
from driftbridge.marginals import Marginal
from driftbridge.numerics.integrate import METHODS, choose_method, march
from driftbridge.numerics.random import Seed, as_generator
from driftbridge.numerics.tensors import as_points, as_state, as_time, as_times, per_row

MOST_VALUES = 2**31
"""The most numbers that one call returns."""

EVALUATIONS = 64
"""Of the field, by default, when a fixed-step method crosses a whole span."""

MARGIN = 1e-3
"""The share of a span that is left out at a singular end."""


class Process:
    """A field, and the distribution that it starts from.

    Args:
        field: The dynamics. It brings the span of times and the reference.
        source: The law at the first time, or for a chain, at the start of each piece.
            Only `sample` needs it.
        report: What the solver chose and reached.
    """

    def __init__(
        self,
        field: Field,
        source: Marginal | Sequence[Marginal] | None = None,
        report: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(field, Field):
            raise InputError("field must be a Field; wrap a network in db.Predictor.")
        self.field, self.source, self.report = field, source, report or {}
        self.times, self.reference = field.times, field.reference
        self.pieces = field.pieces if isinstance(field, Piecewise) else [field]
        self.sources = list(source) if isinstance(source, Sequence) else [source]

    def __repr__(self) -> str:
        return f"Process({type(self.field).__name__}, {self.reference}, times={self.times})"

    def drift(self, x: Any, t: Any) -> Tensor:
        """f + σu, the drift forward in time."""
        return self.field(x, t, "drift")

    def backward_drift(self, x: Any, t: Any) -> Tensor:
        """drift − σ²·score: the drift that runs the process backward, with dt negative."""
        return self.field(x, t, "backward_drift")

    def velocity(self, x: Any, t: Any) -> Tensor:
        """drift − (σ²/2)·score: the noiseless motion that has the same marginals."""
        return self.field(x, t, "velocity")

    def score(self, x: Any, t: Any) -> Tensor:
        """∇ log p_t(x)."""
        return self.field(x, t, "score")

    def control(self, x: Any, t: Any) -> Tensor:
        """u = (drift − f) / σ, the push that is added to the reference."""
        if not self.reference.sigma:
            raise MissingQuantityError("The control is infinite at sigma = 0; use the drift.")
        x = as_state(x)
        t = as_time(t, x)
        return (self.drift(x, t) - self.reference.drift(x, t)) / per_row(self.reference.noise(t), x)

    def sample(
        self, n: int, at: float | None = None, *, seed: Seed = None, **options: Any
    ) -> Tensor:
        """n draws of the state at time `at`, by default the last. Options are those of `paths`.

        A chain starts from the source of the piece that holds `at`, so errors do not add up.
        """
        at = self.times[-1] if at is None else self.moment(at, "at")
        index = max(sum(knot < at for knot in self.times[: len(self.sources)]) - 1, 0)
        source = self.sources[index]
        if source is None:
            raise InputError("This process has no source: pass source=, or use transport(x).")
        checks.count(n, "n", most=MOST_VALUES // math.prod(self.field.event or (1,)))
        generator = as_generator(seed)
        x = source.sample(n, generator)
        return self.transport(x, self.times[index], at, seed=generator, **options)

    def transport(
        self, x: Any, start: float | None = None, stop: float | None = None, **options: Any
    ) -> Tensor:
        """Carry x from `start` to `stop`, by default the first and the last time.

        `stop` before `start` runs backward. Options are those of `paths`.
        """
        start = self.times[0] if start is None else self.moment(start, "start")
        stop = self.times[-1] if stop is None else self.moment(stop, "stop")
        return self.paths(x, [start] if start == stop else [start, stop], **options)[-1]

    def paths(
        self,
        x: Any,
        times: Any = None,
        *,
        method: str | None = None,
        steps: int | None = None,
        tol: float = 1e-3,
        seed: Seed = None,
    ) -> Tensor:
        """Paths from x at `times[0]`, recorded at `times`: `(time, batch, *event)`.

        Args:
            x: `(batch, *event)`. Gradients are kept only if it requires them.
            times: Rising or falling. By default 51 even times over the whole span.
            method, tol: As for `integrate`. Left out, a solved bridge is drawn exactly,
                other noisy processes take Heun steps, and the rest adaptive ones.
            steps: For each piece of a chain.
            seed: For the noise.
        """
        x = self.field.check(as_points(x))
        if times is None:
            times = torch.linspace(self.times[0], self.times[-1], 51, dtype=torch.float64)
        times = as_times([self.moment(t, "time") for t in as_times(times)])
        checks.count(len(times) * x.numel(), "The size of the paths", most=MOST_VALUES)
        exact = method is None and steps is None
        method = choose_method(method, steps, noisy=self.reference.sigma > 0)
        generator = as_generator(seed, x.device)
        result = x.new_empty(len(times), *x.shape)
        result[0] = x
        place = {t: index for index, t in enumerate(times)}
        # A network's activations for this many rows stay in a CPU's cache.
        most = max(32, min(12_000, 2**19 // x[0].numel())) * (1 if x.is_cpu else 32)
        size = math.ceil(len(x) / math.ceil(len(x) / most))
        with torch.set_grad_enabled(torch.is_grad_enabled() and x.requires_grad):
            for first in range(0, len(x), size):
                state = x[first : first + size]
                for piece, leg in self._legs(times):
                    if exact and isinstance(piece, Solved):
                        states = _draw_leg(piece, state, leg, generator)
                    else:
                        states = _step_leg(piece, state, leg, method, steps, tol, generator)
                    for t, state in zip(leg[1:], states, strict=True):
                        if t in place:
                            result[place[t], first : first + size] = state
        return result

    def moment(self, t: Any, name: str = "t") -> float:
        """t as a float within the span. What only rounding sets apart from a knot is that knot."""
        t = float(within(checks.number(t, name), self.times, name))
        knot = min(self.times, key=lambda knot: abs(knot - t))
        return knot if abs(knot - t) <= 1e-12 * (self.times[-1] - self.times[0]) else t

    def _legs(self, times: list[float]) -> Iterator[tuple[Field, list[float]]]:
        """Each piece that `times` pass through, with its share of them, cut at the knots."""
        backward = times[0] > times[-1]
        for piece in self.pieces[::-1] if backward else self.pieces:
            low, high = max(piece.times[0], min(times)), min(piece.times[-1], max(times))
            if low < high:
                inner = (t for t in times if low < t < high)
                yield piece, sorted([low, *inner, high], reverse=backward)


def chain(processes: Sequence[Process]) -> Process:
    """Join processes on adjacent spans. With a Markov reference, that is the bridge through all."""
    if not processes:
        raise InputError("A chain needs at least one process.")
    field = Piecewise([piece for process in processes for piece in process.pieces])
    sources = [source for process in processes for source in process.sources]
    known = [source for source in sources if source is not None]
    source = known if len(known) == len(field.pieces) else sources[0]
    return Process(field, source, {"pieces": [process.report for process in processes]})


def _draw_leg(field: Solved, x: Tensor, times: list[float], generator: Generator) -> list[Tensor]:
    """The states at `times[1:]`, exactly: draw the far end, then the reference pinned to it."""
    forward, states = times[0] < times[-1], []
    end = field.draw_end(x, times[0], "target" if forward else "source", generator)
    for now, t in pairwise(times):
        span, ends = (
            ((now, field.times[-1]), (x, end)) if forward else ((field.times[0], now), (end, x))
        )
        (x,) = Pinned(field.reference, span).draw(*ends, t, seed=generator)
        states.append(x)
    return states


def _step_leg(
    field: Field,
    x: Tensor,
    times: list[float],
    method: str,
    steps: int | None,
    tol: float,
    generator: Generator,
) -> list[Tensor]:
    """The states at `times[1:]`, by time steps."""
    forward, noisy = times[0] < times[-1], field.reference.sigma > 0
    name, end = ("drift", "target") if forward else ("backward_drift", "source")
    margin = MARGIN * (field.times[-1] - field.times[0])
    if field.has(name) and not field.finite(name, times[0]):
        gap = times[1] - times[0]
        times = [times[0] + math.copysign(min(margin, abs(gap) / 2), gap), *times[1:]]
    pinned = field.has(name) and not field.finite(name, times[-1])
    if method == "adaptive":
        grid = [times[-1] - math.copysign(margin, times[-1] - times[0])] if pinned else []
    else:
        whole = EVALUATIONS // len(METHODS[method].weights)
        grid = field.grid(times[0], times[-1], steps, whole)
    solution = march(
        lambda x, t: (field.evaluate(x, t, name),),
        x,
        times,
        grid,
        method,
        tol=tol,
        noise=(lambda t: float(field.reference.noise(t))) if noisy else None,
        pin=(lambda x, t: field.evaluate(x, t, end)) if pinned else None,
        generator=generator,
    )
    return list(solution.states[1:])
