"""On CUDA: Sinkhorn to an error of 0.001, and a training step of an optimal-transport flow.

`flash-sinkhorn` is the peer to compare the first with; it is not run here. torchcfm takes exact
minibatch plans of 256 pairs, with the same network on the same device.
"""

import torch
from torchcfm import ExactOptimalTransportConditionalFlowMatcher

import driftbridge as db
from benchmarks.common import clusters, fastest, heading, mean_cost, row, seconds

STEPS = 500


def run(data, device="cuda", sizes=(10_000, 30_000, 100_000)):
    if device == "cuda" and not torch.cuda.is_available():
        print("\nNo CUDA device, so the GPU benchmark is skipped.")
        return
    heading(f"Sinkhorn on {device}, d = 64", "Points a side", "Iterations", "Time")
    for n in sizes:
        x, y = clusters(n, n, 64)
        epsilon, x, y = (
            0.01 * mean_cost(x, y),
            *(torch.tensor(z, device=device).float() for z in (x, y)),
        )
        plan, took = fastest(lambda x=x, y=y, epsilon=epsilon: db.sinkhorn(x, y, epsilon))
        row(f"{n:,}", plan.iterations, seconds(took))

    x, y = x[:10_000], y[:10_000]
    network, matcher = db.nn.MLP(64).to(device), ExactOptimalTransportConditionalFlowMatcher()
    optimiser = torch.optim.Adam(network.parameters(), 1e-3, fused=True)

    def peer():
        for _ in range(STEPS):
            ends = (z[torch.randint(len(z), (256,), device=device)] for z in (x, y))
            t, state, velocity = matcher.sample_location_and_conditional_flow(*ends)
            optimiser.zero_grad()
            (loss := (network(state, t) - velocity).square().mean()).backward()
            optimiser.step()
        return loss.item()

    def ours():
        return db.solvers.neural(x, y, db.Brownian(0), network=network, steps=STEPS, seed=0)

    heading("An optimal-transport flow", "Method", "A step, pairing included")
    for name, work in (("torchcfm", peer), ("driftbridge, twice the batch", ours)):
        row(name, seconds(fastest(work)[1] / STEPS))
