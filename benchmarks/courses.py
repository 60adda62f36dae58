"""Real time courses: leave out each inner time, and carry every cell of the time before to it.

torchcfm follows its single-cell tutorial: one 3 × 64 SELU network over all spans, σ = 0.1 and
3,000 steps of Adam. It gets centred data of unit scale, which it needs.
"""

import warnings
from collections import defaultdict

import numpy as np
import torch
from torchcfm import ExactOptimalTransportConditionalFlowMatcher

import driftbridge as db
from benchmarks.common import heading, perceptron, row, seconds, timed
from benchmarks.snapshots import folds, real, transported
from driftbridge.metrics import earth_mover, energy_distance


def peer(times, clouds, seed, batch):
    torch.manual_seed(seed)
    np.random.seed(seed)
    mean, d = torch.cat(clouds).mean(0), clouds[0].shape[1]
    scale = (torch.cat(clouds) - mean).std()
    clouds = [(x - mean) / scale for x in clouds]
    network = perceptron(d + 1, 64, 64, 64, d, activation=torch.nn.SELU)
    matcher = ExactOptimalTransportConditionalFlowMatcher(sigma=0.1)
    optimiser = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
    for _ in range(3000):
        parts = []
        for k, gap in enumerate(np.diff(times).tolist()):
            ends = (x[torch.randint(len(x), (batch,))] for x in clouds[k : k + 2])
            t, x, u = matcher.sample_location_and_conditional_flow(*ends)
            parts.append((torch.cat([x, times[k] + gap * t[:, None]], 1), u / gap))
        inputs, wanted = map(torch.cat, zip(*parts, strict=True))
        optimiser.zero_grad()
        (network(inputs) - wanted).square().mean().backward()
        optimiser.step()

    @torch.no_grad()
    def carry(x, start, stop):
        def velocity(x, t):
            return network(torch.cat([x, t.expand(len(x), 1)], 1))

        found = db.integrate(velocity, (x - mean) / scale, (start, stop), method="rk4", steps=25)
        return found.states[-1] * scale + mean

    return carry


def ours(times, clouds, seed, **options):
    model = db.fit(dict(zip(times, clouds, strict=True)), seed=seed, **options)
    return lambda x, start, stop: model.transport(x, start, stop, seed=seed)


def compare(times, clouds, methods, measures):
    """The mean of the time and of each measure, over folds and seeds, for each method."""
    found = defaultdict(list)
    for known, seen, place, t, held in folds(times, clouds):
        guesses = [("The snapshot before", 0, np.nan, seen[place])]
        lines = zip(("straight lines", "splines"), transported(known, seen, place, t), strict=True)
        guesses += [(f"Exact transport, {name}", 0, np.nan, x) for name, x in lines]
        for name, (method, seeds, options) in methods.items():
            for seed in range(seeds):
                carry, took = timed(lambda: method(known, seen, seed, **options))  # noqa: B023
                guesses.append((name, seed, took, carry(seen[place], known[place], t)))
        for name, seed, took, x in guesses:
            found[name].append([seed, took, *(measure(x, held) for measure in measures)])
    return {name: np.array(rows) for name, rows in found.items()}


def run(data):
    if data is None:
        return
    warnings.simplefilter("ignore", db.DriftbridgeWarning)
    heading("eb5, leaving one time out", "Method", "Seeds", "Fit", "W1", "By seed", "Energy")
    methods = {
        "torchcfm, batch 256": (peer, 1, {"batch": 256}),
        "torchcfm, batch 128": (peer, 2, {"batch": 128}),
        "`db.fit`, defaults": (ours, 5, {}),
        '`db.fit(method="mixture")`': (ours, 5, {"method": "mixture"}),
    }
    for name, rows in compare(*real(data, "eb5"), methods, (earth_mover, energy_distance)).items():
        (_, took, distance, energy), seeds = rows.mean(0), np.unique(rows[:, 0])
        each = " ".join(f"{rows[rows[:, 0] == seed, 2].mean():.3f}" for seed in seeds)
        took = "" if np.isnan(took) else seconds(took)
        row(name, len(seeds), took, f"{distance:.3f}", each, f"{energy:.4f}")
    del methods["torchcfm, batch 256"]
    methods = {name: (method, 1, options) for name, (method, _, options) in methods.items()}
    for name in ("emt", "cite", "eb50"):
        heading(f"{name}, leaving one time out", "Method", "Fit", "Energy", "By fold")
        for method, rows in compare(*real(data, name), methods, (energy_distance,)).items():
            took = "" if np.isnan(rows[0, 1]) else seconds(rows[:, 1].mean())
            row(method, took, f"{rows[:, 2].mean():.4g}", " ".join(f"{v:.4g}" for v in rows[:, 2]))
