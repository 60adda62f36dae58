"""100 Euler–Maruyama steps with one and the same drift network, against torchsde.

The floor is 100 plain calls of that network, with no noise and no steps.
"""

from functools import partial

import torch
import torchsde

import driftbridge as db
from benchmarks.common import fastest, heading, perceptron, row, seconds
from driftbridge.metrics import energy_distance, energy_floor

SIGMA, STEPS = 0.5, 100


class Equation:
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, drift):
        self.drift = drift

    def f(self, t, x):
        return self.drift(x, t)

    def g_prod(self, t, x, increment):  # torchsde's fast path: no diffusion tensor is formed
        return SIGMA * increment

    def g(self, t, x):
        return torch.full_like(x, SIGMA)


def peer(drift, x, tuned):
    """Told the step and given an unbounded cache, its noise is many times faster to draw."""
    noise = (
        torchsde.BrownianInterval(0.0, 1.0, x.shape, dt=1 / STEPS, cache_size=None)
        if tuned
        else None
    )
    return torchsde.sdeint(Equation(drift), x, torch.tensor([0.0, 1.0]), noise, "euler", 1 / STEPS)[
        -1
    ]


@torch.no_grad()
def run(data):
    heading(
        "SDE sampling, 100 steps",
        "d",
        "Network",
        "Paths",
        "torchsde, defaults",
        "torchsde, tuned",
        "driftbridge",
        "Floor",
        "Ratio to defaults",
        "Ratio to tuned",
    )
    torch.manual_seed(0)
    for d, width in ((2, 64), (50, 128)):
        network = perceptron(d + 1, width, width, width, d)

        def drift(x, t, network=network):
            return network(torch.cat([x, t.expand(len(x), 1)], 1)) - x

        process = db.Process(db.Formula(db.Brownian(SIGMA), drift=drift))
        for n in (256, 10_000, 200_000):
            x = torch.randn(n, d)
            (theirs, plain), (_, tuned) = (
                fastest(partial(peer, drift, x, on)) for on in (False, True)
            )
            ends, ours = fastest(partial(process.transport, x, method="euler", steps=STEPS))
            bare = STEPS * fastest(partial(drift, x, torch.tensor(0.5)), 1, 200)[1]
            floor = energy_floor(ends[:2000], min(n, 2000))
            if energy_distance(ends[:2000], theirs[:2000]) > 3 * floor:
                raise SystemExit(f"The laws differ at {n} paths.")
            times = map(seconds, (plain, tuned, ours, bare))
            ratios = (f"{t / ours:.1f}×" for t in (plain, tuned))
            row(d, f"3 × {width}", f"{n:,}", *times, *ratios)
