"""How a training is saved to the journal, and taken up from it."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from driftbridge import ranks
from driftbridge.errors import InputError
from driftbridge.journal import current

CONFER = 16
"""Steps after which several processes ask each other whether to stop."""


class Run(Protocol):
    """What is needed of a training in progress."""

    module: nn.Module
    step: int
    steps: int

    @property
    def done(self) -> bool: ...

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class Saver:
    """Resumes a run from the journal, if there is one, and saves it at safe points."""

    def __init__(
        self, run: Run, first_loss: Callable[[], Tensor], left: deque[Any], rate: float
    ) -> None:
        self.settings = run.steps, rate
        self.run, self.first_loss, self.left = run, first_loss, left
        self.journal = current()

    def __enter__(self) -> "Saver":
        if (journal := self.journal) is None:
            return self
        # The first batch also shows a predictor what kind of pairs it learns from.
        before = {name: value.clone() for name, value in self.run.module.state_dict().items()}
        self.name = journal.next("training")
        loss = self.first_loss().detach().cpu().float().reshape(())
        sizes = [value.cpu().float().nan_to_num(0, 0, 0).norm() for value in before.values()]
        self.mark = [
            *self.settings,
            *ranks.agreed(torch.stack([loss, *sizes]).nan_to_num()).tolist(),
        ]
        self.run.module.load_state_dict(before)
        self.left.clear()
        if (saved := journal.read(self.name)) is not None:
            alike = len(saved["mark"]) == len(self.mark) and np.allclose(
                saved["mark"], self.mark, 1e-4, 0
            )
            if not (journal.checked or alike):
                raise InputError(
                    f"Cannot resume from {journal.folder}: the steps, learning rate and first loss "
                    f"were {saved['mark'][:3]} and are now {self.mark[:3]}, or the first weights "
                    "differ. Use the same data, settings and seed, or delete that folder."
                )
            self.run.restore(saved)
        journal.busy = True
        return self

    def offer(self) -> None:
        """Save if it is due, unless batches that are already drawn would be lost."""
        if (journal := self.journal) is None or self.run.done:
            return
        safe = not self.left
        if ranks.size() > 1:
            if self.run.step % CONFER:
                return
            votes = torch.tensor([not safe, journal.stopping, journal.stopping > 0])
            unsafe, signals, stopping = ranks.summed(votes).tolist()
            safe, journal.stopping = not unsafe, journal.stopping or signals // max(stopping, 1)
            # A signal that came after the vote waits for the next, so that all stop together.
            safe = safe and bool(stopping) == bool(journal.stopping)
        if safe and journal.due():
            journal.note(self.name, self.run.state() | {"mark": self.mark})

    def __exit__(self, kind: Any, *_: Any) -> None:
        if self.journal is not None:
            self.journal.busy = False
            if kind is None:
                self.journal.note(self.name, self.run.state() | {"mark": self.mark})
