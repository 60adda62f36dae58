"""Three familiar methods, seen as Schrödinger bridges. Draws three pictures in this folder."""

import torch
from matplotlib.figure import Figure

import driftbridge as db

TIMES = torch.linspace(0, 1, 101)
NOISE = db.Normal([0.0])
DATA = db.Mixture([db.Normal([-1.0], 0.05), db.Normal([2.0], 0.1)], weights=[0.3, 0.7])


def draw(name, panels, n=40):
    """One panel of paths for each title and process."""
    figure = Figure(figsize=(3.4 * len(panels), 3.2), dpi=110, layout="constrained")
    for axes, (title, process) in zip(
        figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True
    ):
        x = process.sample(n, at=0, seed=0)
        axes.plot(
            TIMES, process.paths(x, TIMES, seed=0)[:, :, 0], color="#1769aa", lw=0.6, alpha=0.7
        )
        axes.set(title=title, xlabel="time", xlim=(0, 1))
    figure.savefig(name)


# A diffusion model's noising is the bridge from data to noise that needs no control.
panels = {}
for total in (1, 4, 10):
    bridge = db.solvers.grid(DATA, NOISE, db.VariancePreserving(0.1, 2 * total - 0.1))
    panels[f"∫β = {total}: KL {bridge.report['kl']:.2g}"] = bridge
draw("diffusion.png", panels)

# As the noise vanishes, paths straighten and stop crossing: optimal transport.
draw(
    "small_noise.png",
    {f"σ = {s}": db.solvers.grid(NOISE, DATA, db.Brownian(s)) for s in (1, 0.3, 0.03)},
)

# Flow matching on independent pairs gets there too, but on curved paths that cost more.
panels = {}
for title, process in (
    ("Flow matching", db.solvers.exact_flow(DATA)),
    ("The bridge, σ → 0", db.solvers.grid(NOISE, DATA, db.Brownian(0.03)).probability_flow()),
):
    paths = process.paths(NOISE.sample(1000, seed=0), TIMES)
    panels[f"{title}: E∫v² = {100 * paths.diff(dim=0).square().sum(0).mean():.2f}"] = process
draw("independent_pairs.png", panels)
