"""The loop of Markovian fitting: match, pair again, and stop once the coupling stays put."""

from dataclasses import replace
from typing import Any

import torch
from torch import Generator

from driftbridge.couplings import Coupling
from driftbridge.numerics.tensors import is_image
from driftbridge.preconditioning import Preconditioned
from driftbridge.process import Process
from driftbridge.regression import Recipe
from driftbridge.solvers.matching import MOST_NARROW, hold_out, match
from driftbridge.solvers.nonlinear import Paths, Pushed
from driftbridge.solvers.pairing import DRAWS, Ends, movement, recoupled

MOST, MOST_FOR_IMAGES, LEAST_NONLINEAR = 6, 2, 4
LEAST_PAIRS = 600
MOVED, TURNED = 0.005, 0.03
"""Changes of correlation, beyond chance, under which the coupling counts as settled."""
LATER_PACE = 0.3
"""Of learning after the first round. At the full rate a network first loses what it knew."""
IMAGE_STEPS, WIDE_STEPS = 12, 16
"""Of simulation, when pairing again takes a costly network. More move a correlation by 0.001."""


class Rounds:
    """Trains `field`, which drives `process`. The same rows are held out throughout."""

    def __init__(
        self,
        process: Process,
        field: Preconditioned,
        ends: Ends,
        first: Coupling,
        generator: Generator,
    ) -> None:
        self.process, self.field, self.ends, self.generator = process, field, ends, generator
        sizes, x = [len(cloud.x) for cloud in ends.clouds], ends.clouds[0].x
        self.images, self.features = is_image(x.shape[1:]), x[0].numel()
        wide = self.features > MOST_NARROW and not isinstance(process.field, Pushed)
        self.options = {"steps": IMAGE_STEPS if self.images else WIDE_STEPS} if wide else {}
        self.probes = 64 if self.images else min(max(*sizes, 300), 3000)
        least = min(max(DRAWS * max(sizes), 1000), 4000)  # a few rows need fewer partners
        wanted = max(4 * max(sizes), 1000) if self.images else max(2 * max(sizes), least)
        self.count = min(wanted, 30_000, max(1000, 2**22 // self.features))
        self.rest, self.held = hold_out(field, first, generator)
        self.unseen = None
        if self.held is not None:  # drawn partners take the numbers of their real rows
            self.unseen = [
                (self.held.rows % sizes[0]).unique(),
                (self.held.columns % sizes[1]).unique(),
            ]
        self.paths = self._first_paths(process.field) if isinstance(process.field, Pushed) else None

    def run(self, recipe: Recipe, steps: int, rounds: int | None) -> None:
        """Exactly `rounds` rounds, or as many as it takes. Each joins the process's report."""
        # Simulating more pairs than a short training can learn from would take most of its time.
        useful = max(steps * (4 if self.images else 40), LEAST_PAIRS)
        self.count, self.probes = min(self.count, useful), min(self.probes, useful // 2)
        report, teacher = self.process.report, self.paths.teach if self.paths else None
        report["rounds"], pace, done = [], 1.0, 0
        for index in range(rounds or (MOST_FOR_IMAGES if self.images else MOST)):
            if index:
                self._pair_again()
                pace = LATER_PACE
            count, parts = max(steps // 2, 1) if index else steps, (self.rest, self.held)
            last = match(self.field, self.rest, recipe, count, self.generator, parts, teacher, pace)
            report["training"] = last | {key: done + last[key] for key in ("steps", "kept")}
            done += last["steps"]
            found = movement(self.process, self.rest, self.probes, self.generator, **self.options)
            report["rounds"].append(found)
            report["settled"] = (
                abs(found["moved"]) <= MOVED + 2 * found["moved_by_chance"]
                and found["turned"] <= TURNED + 2 * found["turned_by_chance"]
            )
            if rounds is None and self._done(report):
                break

    def _done(self, report: dict[str, Any]) -> bool:
        done = len(report["rounds"])
        if self.paths is not None:
            return bool(report["settled"]) and done >= LEAST_NONLINEAR
        # A round only tightens a plan. Once it stops doing so, the rest is the network's blur.
        loose = done > 1 or report["start"] in ("plan", "mixture")
        return bool(report["settled"] or (loose and report["rounds"][-1]["moved"] < 0))

    def _pair_again(self) -> None:
        times = self.paths.times if self.paths else None
        self.rest, self.held, simulated = recoupled(
            self.process, self.ends, self.unseen, self.count, self.generator, times, **self.options
        )
        count = min(len(self.rest), 2**23 // self.features)
        self.field.recouple(replace(self.rest, head=None).draw(count, self.generator))
        if self.paths is not None:
            self.paths.between(simulated[0], simulated[-1], simulated)

    def _first_paths(self, pushed: Pushed) -> Paths:
        """A path for each of as many pairs as memory allows, which become the coupling."""
        generator = self.generator
        some = torch.cat([cloud.sample(500, generator) for cloud in self.ends.clouds])
        paths = Paths(self.field, pushed.clock, some, generator)
        self.count = paths.most
        parts = [self.rest.draw(2 * self.count, generator)]
        if self.held is not None:
            parts.append(self.held.take(torch.arange(len(self.held)), generator))
        x0, x1 = torch.cat([part.x0 for part in parts]), torch.cat([part.x1 for part in parts])
        coupling = Coupling.of_rows(x0, x1, generator)
        out = coupling.rows >= 2 * self.count
        self.rest, self.held = coupling.subset(~out), coupling.subset(out) if out.any() else None
        paths.between(x0, x1)
        return paths
