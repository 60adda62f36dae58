"""Who becomes who: fates, ancestors, transitions between types, growth rates and couplings."""

from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Generator, Tensor

from driftbridge import checks
from driftbridge.data.atlas import Atlas
from driftbridge.data.tables import Table
from driftbridge.errors import InputError
from driftbridge.guidance import Given
from driftbridge.numerics.neighbours import neighbourhood
from driftbridge.numerics.plans import sinkhorn
from driftbridge.numerics.progress import tracked
from driftbridge.numerics.random import Seed, as_generator
from driftbridge.process import Process

if TYPE_CHECKING:
    from driftbridge.model.model import Model

DRAWS, NEIGHBOURS = 64, 15
STEPS = 8
"""Of Heun's method in each span. A type is a coarser thing than a state."""
CHUNK_PATHS, TYPE_PATHS, PARTNERS = 2**15, 1500, 64


class Types:
    """The annotation of any state at one observed time, from its nearest annotated rows."""

    def __init__(self, model: "Model", by: Any, t: float) -> None:
        atlas, place = _atlas(model), _observed(model, t)
        name = atlas.name(by)
        self.classes, codes = atlas.classes[name], atlas.codes[name][place]
        self.rows, self.codes = atlas.rows[place][codes >= 0], codes[codes >= 0]
        self.contexts = atlas.contexts and atlas.contexts[place][codes >= 0]
        if not len(self.codes):
            raise InputError(f"No row at time {t:g} has a value of {name!r}. Choose another time.")
        self.shares = self.codes.bincount(minlength=len(self.classes)).double() / len(self.codes)
        self.count = max(1, min(NEIGHBOURS, len(self.codes) // 10))
        # In many dimensions neighbours favour the common types. Gains restore the true shares.
        self.gains = torch.ones_like(self.shares)
        weights, index = neighbourhood(self.rows[:2000], self.rows, self.count + 1)
        votes = self._votes(weights[:, 1:] + 1e-12, index[:, 1:])
        wanted = self.codes[:2000].bincount(minlength=len(self.classes))
        for _ in range(10):
            found = (votes * self.gains / (votes @ self.gains)[:, None]).sum(0)
            self.gains = (self.gains * (wanted + 1) / (found + 1)).clamp(0.25, 4)

    def of(self, x: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Chances and their errors, from paths' ends `(row, draw, *event)` and their weights."""
        (n, draws), weights = weights.shape, weights / weights.sum(1, keepdim=True)
        near, index = neighbourhood(x.flatten(0, 1), self.rows, self.count)
        near = near * self.gains[self.codes[index]]
        near = near / near.sum(1, keepdim=True)
        votes = self._votes(near, index).view(n, draws, -1)
        mean = (weights[..., None] * votes).sum(1)
        variance = (weights[..., None] * (votes - mean[:, None])).square().sum(1)
        # Paths that end alike rest on the same few annotated rows, however many the paths are.
        owner = torch.arange(n).repeat_interleave(draws)[:, None]
        pairs, place = (owner * len(self.rows) + index).unique(return_inverse=True)
        mass = near.new_zeros(len(pairs)).index_add_(
            0, place.flatten(), (near * weights.view(-1, 1)).flatten()
        )
        overlap = near.new_zeros(n).index_add_(0, pairs // len(self.rows), mass**2)[:, None]
        # One made-up path of no known kind, since never having been seen is not being impossible.
        chances = (draws * mean + self.shares) / (draws + 1)
        return chances, (variance + overlap * chances * (1 - chances)).sqrt()

    def _votes(self, weights: Tensor, index: Tensor) -> Tensor:
        votes = weights.new_zeros(len(index), len(self.classes))
        return votes.scatter_add_(1, self.codes[index], weights)


def table(
    model: "Model",
    rows: Any,
    start: Any,
    stop: float,
    by: Any,
    draws: int,
    stderr: bool,
    seed: Seed,
    *,
    forward: bool,
) -> pd.DataFrame:
    """See `Model.fates`."""
    types, found = Types(model, by, stop), model.read(rows)
    draws, generator = checks.count(draws, "draws", least=2, most=10**5), as_generator(seed)
    x, starts = states_of(model, found), model.starts(found, start, 0 if forward else -1)
    able = starts <= stop if forward else starts >= stop
    if not able.any():
        word, other = ("after", "ancestors") if forward else ("before", "fates")
        raise InputError(f"Every row starts {word} time {stop:g}. Change stop, or ask for {other}.")
    process = model.conditioned(found)
    results = torch.full((2, len(x), len(types.classes)), torch.nan, dtype=torch.float64)
    for t in np.unique(starts[able]).tolist():
        size = max(1, min(CHUNK_PATHS, 2**23 // x[0].numel()) // draws)
        for some in tracked(torch.from_numpy(starts == t).nonzero()[:, 0].split(size), "Following"):
            each = some.repeat_interleave(draws)
            ends, weights = _follow(
                model, for_rows(process, each, len(x)), x[each], t, stop, generator
            )
            results[:, some] = torch.stack(
                types.of(ends.unflatten(0, (-1, draws)), weights.view(-1, draws))
            )
    seen = (types.shares > 0).numpy()
    names = np.array(types.classes, dtype=object)[seen]
    columns = [*names, *(f"{name} stderr" for name in names if stderr)]
    return pd.DataFrame(
        np.hstack(list(results.numpy()[: 1 + stderr, :, seen])), index_of(found), columns
    )


def transitions(
    model: "Model", start: float, stop: float, by: Any, generator: Generator
) -> pd.DataFrame:
    """See `Model.transitions`."""
    before, after, shares = Types(model, by, start), Types(model, by, stop), {}
    for code in before.codes.unique().tolist():
        members = (before.codes == code).nonzero()[:, 0]
        members = members[torch.arange(TYPE_PATHS) % len(members)]
        process = model.process
        if isinstance(before.contexts, Tensor) and not isinstance(process.pieces[0], Given):
            process = process.given(before.contexts[members])
        ends, weights = _follow(model, process, before.rows[members], start, stop, generator)
        shares[before.classes[code]] = after.of(ends[None], weights[None])[0][0].numpy()
    frame = pd.DataFrame.from_dict(shares, "index", columns=after.classes)
    frame = frame.loc[:, (after.shares > 0).numpy()]
    return frame.rename_axis(index=f"at {start:g}", columns=f"at {stop:g}")


def rates(model: "Model", found: Table, start: Any) -> Tensor:
    """See `Model.growth`."""
    if model.grown is None:
        raise InputError("This model has no growth. Fit it with growth=True (--growth).")
    x, starts = states_of(model, found), model.starts(found, start)
    result = torch.empty(len(x), dtype=torch.float64)
    for t in np.unique(starts).tolist():
        rows, origin = torch.from_numpy(starts == t), max(k for k in model.times[:-1] if k <= t)
        back = (
            x[rows] if t == origin else model.carry(model.process, x[rows], [t, origin], seed=0)[1]
        )
        result[rows] = model.grown.rate(back, origin)
    return result


def couplings(model: "Model", found: Table, generator: Generator) -> dict[tuple[Any, Any], Any]:
    """See `Model.couplings`. Each row's partners are drawn, so no sum is biased by truncation."""
    from scipy.sparse import csr_matrix

    schema = model.schema
    if schema.time is None or not schema.has(found, schema.time):
        raise InputError("Couplings need a time course, and rows that have its time column.")
    if schema.labels and not schema.labels.classes:
        raise InputError("Couplings cannot keep to continuous labels. Use transport.")
    x, starts, result = states_of(model, found), model.starts(found, None), {}
    spelt = found.side(schema.time, "time")[0].frame.iloc[:, 0]
    piece = model.conditioned(found).pieces[0]
    groups = piece.context.expand(len(x)) if isinstance(piece, Given) else torch.zeros(len(x))
    if len(times := np.unique(starts).tolist()) < 2:
        raise InputError(f"Every row has time {times[0]:g}. Couplings need two or more times.")
    for start, stop in pairwise(times):
        down, across = (np.flatnonzero(starts == t) for t in (start, stop))
        masses = torch.ones(len(down), dtype=torch.float64)
        if model.grown is not None:
            masses = (rates(model, found.subset(starts == start), start) * (stop - start)).exp()
        entries = []
        for group in groups[down].unique():
            i, j = ((groups[side] == group).nonzero()[:, 0] for side in (down, across))
            if model.report.get("paired") and len(down) == len(across):
                entries.append((masses[i], i, i))
            elif len(j):
                epsilon = model.process.reference.added(start, stop)
                plan = sinkhorn(x[down][i], x[across][j], epsilon, a=masses[i])
                if plan.entries is None:  # every row gets partners, however little it grows
                    even = replace(plan, a=torch.full_like(plan.a, 1 / len(i)))
                    p, q = even.pairs(PARTNERS * max(len(i), len(j)), generator)
                    mass = plan.a[p] / p.bincount()[p]
                else:
                    p, q, mass = plan.entries
                entries.append((mass * masses[i].sum(), i[p], j[q]))
        if not entries:
            raise InputError(f"The rows at times {start:g} and {stop:g} share no label.")
        values, *where = (torch.cat(part).numpy() for part in zip(*entries, strict=True))
        matrix = csr_matrix((values / values.sum(), tuple(where)), (len(down), len(across)))
        if found.kind == "cells":
            names = (pd.DataFrame(index=found.frame.index[side]) for side in (down, across))
            matrix = checks.extra("anndata", "cells").AnnData(matrix, *names)
        result[tuple(spelt.iloc[[down[0], across[0]]].tolist())] = matrix
    return result


def states_of(model: "Model", found: Table) -> Tensor:
    """A table's rows as states of the process."""
    return model.schema.encode(found.numbers(model.schema.locate(found)))


def index_of(found: Table) -> pd.Index:
    """The index for a result with a row for each of the table's."""
    return pd.RangeIndex(len(found)) if found.from_text else found.frame.index


def for_rows(process: Process, chosen: Tensor, total: int) -> Process:
    """The process for some of `total` rows, which may each have their own label."""
    piece = process.pieces[0]
    if isinstance(piece, Given) and len(piece.context) == total:
        return process.given(piece.context[chosen], piece.guidance, piece.interval)
    return process


def _follow(
    model: "Model", process: Process, x: Tensor, start: float, stop: float, generator: Generator
) -> tuple[Tensor, Tensor]:
    """The end of a path from each state, and going forward, how much it multiplied on the way."""
    weights = torch.ones(len(x), dtype=torch.float64)
    knots = [t for t in model.times if min(start, stop) < t < max(start, stop)]
    for here, there in pairwise(sorted({start, *knots, stop}, reverse=stop < start)):
        if model.grown is not None and here < there and here in model.times:
            weights *= model.grown.factor(x, here, there)
        piece = process.pieces[sum(t <= min(here, there) for t in model.times) - 1]
        drawn = piece.draws(here, "target" if here < there else "source", False)
        steps = None if drawn or not process.reference.sigma else STEPS
        x = model.carry(process, x, [here, there], seed=generator, steps=steps)[1]
    return x, weights


def _atlas(model: "Model") -> Atlas:
    if model.atlas is None:
        raise InputError(
            "This model kept no annotated rows. Fit a bridge or a time course with keep= (--keep)."
        )
    return model.atlas


def _observed(model: "Model", t: float) -> int:
    if t not in model.times:
        raise InputError(
            f"Annotations are known only at the observed times, "
            f"{', '.join(f'{each:g}' for each in model.times)}, and not at {t:g}."
        )
    return model.times.index(t)
