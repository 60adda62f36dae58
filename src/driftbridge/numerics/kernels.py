"""Gibbs kernels between point clouds, applied without leaving the range of a float.

Only the term x·y of the cost ½|x − y|² couples the two sides, so a plan is

    P_ij = a_i softmax_j(x_i·y_j / ε + h_j)

for some column potential h. Its rows are right by construction. A kernel gives its column sums.

Rows are handled in blocks. A block is formed as exp(logit − row maximum) at an anchor h₀ and then
serves every h near h₀ by two matrix-vector products. As many blocks as fit in the memory budget
are kept, dense or (when ε is small) truncated to sparse; the rest are formed again on each pass.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from driftbridge.numerics.cpu import keep_heap, linear
from driftbridge.numerics.random import pick, strata

MEMORY = 640 * 2**20
"""Bytes of kernel kept between iterations, by default."""

BITS = 1 / math.log(2)  # logits are in base 2, since exp2 is three times faster than exp
BLOCK = 2**20  # entries: with its float32 copy, a block stays in a CPU's cache


class Slack(NamedTuple):
    """Marginals that may give way, at a price of ρ · KL from their weights.

    Attributes:
        prices: ρ for the rows and for the columns; infinity holds one fixed.
        costs: Each side's own part of the cost, which matters only if its mass can change.
    """

    prices: tuple[float, float]
    costs: tuple[Tensor, Tensor]


class Clouds:
    """Two weighted clouds, centred and scaled, and the scratch space for their products.

    Moving a cloud, or scaling x by s and y by 1/s, changes the potentials but not the plan.
    So offsets and units cost no digits: `x` and `y` have mean 0 and mean square 1, and a
    regulariser ε in the user's units is ε / `unit` here.
    """

    slack: Slack | None = None

    def __init__(self, x: Tensor, y: Tensor, a: Tensor, b: Tensor, unit: float = 1.0) -> None:
        self.x, self.y, self.a, self.b, self.unit = x, y, a, b, unit
        size = BLOCK * (1 if x.device.type == "cpu" else 32)
        self.block = min(len(x), max(2, size // len(y) // 2 * 2))
        keep_heap()
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}

    @classmethod
    def standardised(cls, x: Tensor, y: Tensor, a: Tensor, b: Tensor) -> "Clouds":
        """From float64 clouds `(n, d)` and `(m, d)` with weights that total 1."""
        x, y = x - x[0], y - y[0]  # equal points become exactly zero
        sizes = [
            float(w @ z.sub_(w @ z).norm(dim=1).square()) ** 0.5 or 1.0 for z, w in ((x, a), (y, b))
        ]
        return cls(x.div_(sizes[0]), y.div_(sizes[1]), a, b, sizes[0] * sizes[1])

    def subset(self, rows: Tensor, columns: Tensor) -> "Clouds":
        """Only the chosen points."""
        return Clouds(self.x[rows], self.y[columns], self.a[rows], self.b[columns], self.unit)

    def on_cpu(self) -> "Clouds":
        """The same clouds in main memory."""
        return Clouds(self.x.cpu(), self.y.cpu(), self.a.cpu(), self.b.cpu(), self.unit)

    @cached_property
    def lengths(self) -> tuple[Tensor, Tensor]:
        """|x_i| and |y_j|."""
        return self.x.norm(dim=1), self.y.norm(dim=1)

    def blocks(self) -> list[slice]:
        """The rows, a block at a time."""
        n = len(self.x)
        return [slice(start, min(start + self.block, n)) for start in range(0, n, self.block)]

    def buffer(self, name: str, rows: int, dtype: torch.dtype) -> Tensor:
        """A `(rows, m)` array that is allocated once."""
        held = self._buffers.get((name, dtype))
        if held is None or len(held) < rows:
            shape = (rows, len(self.y))
            if self.x.device.type == "cpu":
                # NumPy asks for huge pages, which are six times faster to touch for the first time.
                held = torch.from_numpy(np.empty(shape, torch.empty(0, dtype=dtype).numpy().dtype))
            else:
                held = torch.empty(shape, dtype=dtype, device=self.x.device)
            self._buffers[name, dtype] = held
        return held[:rows]

    def release(self) -> None:
        """Free the scratch space."""
        self._buffers.clear()


@dataclass
class _Block:
    rows: slice
    matrix: Any  # exp2(logit − peak): a tensor, or a SciPy sparse array


class Kernel:
    """The Gibbs kernel of `clouds` at one ε, in whichever precision and form `tol` allows."""

    def __init__(self, clouds: Clouds, epsilon: float, tol: float, memory: int = MEMORY) -> None:
        self.clouds, self.epsilon, self.tol, self.memory = clouds, epsilon, tol, memory
        self.a, self.b = clouds.a, clouds.b  # with slack, the masses that the last pass asked for
        self.slack = clouds.slack or Slack((math.inf, math.inf), (clouds.a, clouds.b))
        self.give = epsilon / self.slack.prices[1]
        self.dtype = torch.float32 if tol >= 1e-5 else torch.float64
        self.anchor: Tensor | None = None
        self.window: float | None = None  # a sparse block keeps the logits this near its peak
        self.kept: list[_Block] = []
        self.rounding = 0.0  # how far arithmetic may move the marginal error
        self.passes, self.peaks = 0, torch.empty_like(clouds.a)
        self.fresh = False  # whether the last pass was at the anchor

    def apply(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """For the plan at h: log Σ_j exp(x_i·y_j/ε + h_j) by row, and each log column sum."""
        self.passes += 1
        if self.passes % 10 == 1:
            self._try_sparse(h)
        low, high = (0.0, math.inf) if self.anchor is None else (h - self.anchor).aminmax()
        self.fresh = self.anchor is None or not high - low <= self.radius
        if self.anchor is None or self.fresh:
            self.move_to(h)
            shift, high = torch.zeros_like(h), 0.0
        else:
            shift = h - self.anchor
        scaling = (shift - high).exp()
        v = scaling if self.window else scaling.to(self.dtype)
        columns, sums = self._sums(v)
        rows = sums.log() + self.peaks / BITS + self.centre + high
        columns *= scaling
        if self.give:
            self.b = self._wanted(h).softmax(0).clamp_(min=1e-100)
        # A column that the floor or the truncation hides needs its true sum to be moved far enough.
        starved = (columns < 1e-7 * self.b).nonzero()[:, 0] if self.fresh else None
        columns = columns.clamp_(min=1e-300).log_()
        if starved is not None and len(starved):
            columns[starved] = h[starved] + soft_maximum(
                self.clouds.y[starved] / self.epsilon, self.clouds.x, self.a.log() - rows
            )
        if self.window and not self.fresh:
            columns = torch.maximum(columns, self.b.log() - self.window)
        return rows, columns

    def _sums(self, v: Tensor) -> tuple[Tensor, Tensor]:
        """Σ_i a_i K_ij / (K v)_i for each column, and K v."""
        # Results go into arrays made beforehand: small ones kept between large ones would
        # fragment the heap until it was as large as the whole kernel.
        columns, sums = torch.zeros_like(self.b), torch.empty_like(self.a)
        free, level = self.slack.prices[0] < math.inf, sums.new_tensor(-math.inf)
        for block in self.blocks():
            sums[block.rows] = total = _times(block.matrix, v)
            mass = self.a[block.rows]
            if free:  # the masses total 1 only at the end, so those so far are scaled down
                logs = self._sent(total.log() + self.peaks[block.rows] / BITS, block.rows)
                before, level = level, level.logaddexp(logs.logsumexp(0))
                columns *= (before - level).exp()
                mass = (logs - level).exp()
            columns += _times(block.matrix, (mass / total).to(v.dtype), transposed=True)
        if free:
            self.a = self._sent(sums.log() + self.peaks / BITS).softmax(0).clamp_(min=1e-100)
        return columns, sums

    def _sent(self, logs: Tensor, rows: slice = slice(None)) -> Tensor:
        """The log-mass that free rows send, up to a constant, given log Σ_j K_ij exp(h_j)."""
        gains = self.epsilon * logs - self.slack.costs[0][rows]
        return self.clouds.a[rows].log() + gains / (self.slack.prices[0] + self.epsilon)

    def _wanted(self, h: Tensor) -> Tensor:
        """The log-mass that free columns ask for at h, up to a constant."""
        log_b = self.clouds.b.log()
        return log_b - self.give * (h - log_b) - self.slack.costs[1] / self.slack.prices[1]

    def value(self, h: Tensor, rows: Tensor) -> Tensor:
        """The semi-dual J at h. With slack, each side's mean becomes a soft minimum."""
        price = self.slack.prices[0]
        gained = -self._wanted(h).logsumexp(0) / self.give if self.give else self.b @ h
        if price == math.inf:
            return gained - self.a @ rows
        return gained - self._sent(rows).logsumexp(0) * (1 + price / self.epsilon)

    def is_faithful(self) -> bool:
        """Whether the last pass can be trusted as final. If not, the next one will be."""
        if self.window and not self.fresh:
            self.anchor = None
        return self.anchor is not None

    def draw(self, n: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """n stratified pairs (i, j) from the plan at the anchor, in the order of i."""
        a, m = self.clouds.a, len(self.clouds.y)
        levels = strata(n, generator)
        rows = pick(a, levels)
        shares = ((levels - (a.cumsum(0) - a)[rows]) / a[rows]).clamp_(1e-9, 1 - 1e-9)
        edges = torch.tensor([block.stop for block in self.clouds.blocks()], device=a.device)
        cuts = torch.searchsorted(rows, edges[:-1]).tolist()
        columns = torch.empty_like(rows)
        parts = (whole.tensor_split(cuts) for whole in (rows, shares, columns))
        for block, row, share, out in zip(self.blocks(), *parts, strict=True):
            # One search over the block's rows laid end to end serves any count of draws per row.
            below = self.clouds.buffer("below", len(block.matrix), torch.float64)
            below.copy_(block.matrix).cumsum_(1)
            below.div_(below[:, -1:].clone()).add_(
                torch.arange(len(below), device=a.device)[:, None]
            )
            local = row - block.rows.start
            out.copy_(torch.searchsorted(below.view(-1), local + share) - local * m)
        return rows, columns

    @property
    def radius(self) -> float:
        """How far h may spread from the anchor before entries that were cut off could matter."""
        if self.window:
            return self.window + math.log(self.tol) - 3
        return 24.0 if self.dtype == torch.float32 else 200.0

    def move_to(self, h: Tensor) -> None:
        """Anchor at h; blocks are formed again as they are next used."""
        clouds = self.clouds
        # Rounding moves a logit, and so the relative mass, by about eps times its largest term.
        centre = clouds.b @ h
        size = 1 / self.epsilon + float(clouds.b @ (h - centre).abs()) + 8
        precise = self.dtype == torch.float64 or size * 2**-24 > self.tol / 8
        dtype = torch.float64 if precise else torch.float32
        self.rounding = size * torch.finfo(dtype).eps / 2 + 4 * torch.finfo(self.dtype).eps
        # One more column makes the product add h as well.
        self.left = torch.cat([clouds.x, torch.ones_like(clouds.x[:, :1])], 1).to(dtype)
        right = torch.cat([clouds.y / self.epsilon, (h - centre)[:, None]], 1) * BITS
        self.right, self.anchor, self.centre = right.to(dtype), h, float(centre)
        self.kept = []

    def _try_sparse(self, h: Tensor) -> None:
        """Switch to sparse blocks if a few hundredths of the entries hold all the mass."""
        clouds = self.clouds
        if self.window or h.device.type != "cpu" or len(clouds.x) * len(h) < 2**18:
            return
        logits = clouds.x[:: max(1, len(clouds.x) // 32)] @ clouds.y.T / self.epsilon + h
        depth = (logits.amax(1, keepdim=True) - logits).flatten()
        needed = 9 - math.log(self.tol)
        room = min(0.04, self.memory / 16 / len(clouds.x) / len(h))
        # Truncating costs about ten dense passes, so a kernel that fits gets those first.
        waiting = self.passes == 1 and len(clouds.x) * len(h) * 4 <= self.memory
        if (depth < needed).double().mean() > (room / 10 if waiting else room):
            return
        # Spare entries let h travel further before the blocks must be formed again.
        spare = min(room, 48 / min(len(clouds.x), len(h)))
        widest = float(depth.kthvalue(max(1, int(spare * len(depth)))).values)
        self.window, self.anchor = min(max(needed, widest), 300.0), None
        clouds.release()

    def blocks(self) -> Iterator[_Block]:
        """Each block at the anchor. One that is not kept is valid only until the next."""
        clouds, held = self.clouds, 0
        done = len(self.kept)
        if done and not self.window:  # they lie end to end, and one product is faster than many
            stop = self.kept[-1].rows.stop
            yield _Block(slice(0, stop), clouds.buffer("kept", stop, self.dtype))
        else:
            yield from self.kept
        for index, rows in enumerate(clouds.blocks()[done:], done):
            if self.window:
                block = self._sparse(rows, self.window)
                held += 12 * block.matrix.nnz
                keep = index == len(self.kept) and self.fresh and held <= self.memory
            else:
                room = min(len(clouds.x), self.memory // (len(clouds.y) * self.dtype.itemsize))
                keep = rows.stop <= room
                home = clouds.buffer("kept", room, self.dtype)[rows] if keep else None
                block = self._dense(rows, home)
            if keep:
                self.kept.append(block)
            yield block

    def _logits(self, rows: slice) -> Tensor:
        """A block's logits in bits, each row less its largest."""
        left = self.left[rows]
        if left.dtype == torch.float32 and left.shape[1] > 16:
            logits = linear(left, self.right)
        else:  # so little arithmetic that allocating would cost more
            scratch = self.clouds.buffer("logits", len(left), left.dtype)
            logits = torch.mm(left, self.right.T, out=scratch)
        peak = logits.amax(1, keepdim=True)
        self.peaks[rows] = peak[:, 0]
        return logits.sub_(peak)

    def _dense(self, rows: slice, home: Tensor | None) -> _Block:
        logits = self._logits(rows)
        if logits.dtype != self.dtype:
            logits = self.clouds.buffer("logits", len(logits), self.dtype).copy_(logits)
        # Denormal numbers are many times slower, so tiny entries stop at a floor.
        logits.clamp_(min=-80 if self.dtype == torch.float32 else -600)
        matrix = torch.exp2(logits, out=logits if home is None else home)
        return _Block(rows, matrix)

    def _sparse(self, rows: slice, window: float) -> _Block:
        from scipy.sparse import csr_array

        values = self._logits(rows).numpy()
        where = np.flatnonzero(values >= -window * BITS)
        n, m = values.shape
        starts = np.searchsorted(where, np.arange(n + 1) * m).astype(np.int32)
        entries = np.exp2(values.ravel()[where].astype(np.float64))
        matrix = csr_array((entries, (where % m).astype(np.int32), starts), shape=(n, m))
        return _Block(rows, matrix)


def soft_maximum(x: Tensor, y: Tensor, h: Tensor) -> Tensor:
    """log Σ_j exp(x_i·y_j + h_j) for each row of x, in bounded memory."""
    result, size = x.new_empty(len(x)), max(1, BLOCK // 2 // len(y))
    for rows, out in zip(x.split(size), result.split(size), strict=True):
        logits = torch.addmm(h, rows, y.T, beta=BITS, alpha=BITS)
        peak = logits.amax(1, keepdim=True)
        out.copy_(logits.sub_(peak).clamp_(min=-100).exp2_().sum(1).log() + peak[:, 0] / BITS)
    return result


def _times(matrix: Any, vector: Tensor, *, transposed: bool = False) -> Tensor:
    """matrix @ vector, or vector @ matrix."""
    if not isinstance(matrix, Tensor):
        return torch.from_numpy((matrix.T if transposed else matrix) @ vector.numpy())
    if not transposed:
        return linear(vector[None], matrix)[0]
    if not matrix.is_cpu or matrix.dtype != torch.float32:
        return vector @ matrix
    # A weighted sum of rows in bags runs on every core, which some BLAS builds do not, and keeps
    # float32 sums short.
    n, threads = len(matrix), torch.get_num_threads()
    starts = torch.arange(0, n, math.ceil(n / threads / math.ceil(n / threads / 2048)))
    bags = embedding_bag(torch.arange(n), matrix, starts, mode="sum", per_sample_weights=vector)
    return bags.sum(0)
