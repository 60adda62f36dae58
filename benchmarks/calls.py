"""Calls from Python on one row and on many, beside the calls of the network that they need.

The floor is `process.calls` passes of the bare network on as many rows; for a likelihood, each with
a backward pass for every dimension. The data are four clusters in 8 dimensions.
"""

import tempfile

import pandas as pd
import torch

import driftbridge as db
from benchmarks.common import clusters, fastest, heading, row


def run(data):
    x, y = (pd.DataFrame(z).add_prefix("x") for z in clusters(20_000, 20_000, 8, seed=3))
    flow = db.fit(y[:2000], steps=500, seed=0)
    bridge = db.fit(x[:2000], y[:2000], steps=500, seed=0)
    mixture = db.fit(x[:2000], y[:2000], method="mixture", seed=0)
    heading("Calls", "Call", "Rows", "Time", "Floor", "Ratio")

    def floor(model, n, gradients):
        network, z = model.process.pieces[0].network, torch.randn(n, 8, requires_grad=gradients)

        def once():
            output = network(z, torch.rand(1).expand(n))
            for k in range(8 * gradients):
                torch.autograd.grad(output[:, k].sum(), z, retain_graph=True)

        return fastest(once, 0.5)[1] * model.process.calls

    for name, model, work, sizes in (
        ("`sample`, a flow", flow, lambda n: flow.sample(n, seed=0), (1, 20_000)),
        ("`log_prob`", flow, lambda n: flow.log_prob(y[:n]), (1, 2000)),
        ("`transport`, neural", bridge, lambda n: bridge.transport(x[:n], seed=0), (1, 20_000)),
        ("`transport`, a mixture", None, lambda n: mixture.transport(x[:n], seed=0), (1, 20_000)),
    ):
        for n in sizes:
            took = fastest(lambda n=n, work=work: work(n), 1)[1]
            least = model and floor(model, n, name == "`log_prob`")
            beside = (f"{1000 * least:.1f} ms", f"{took / least:.1f}×") if least else ("", "")
            row(name, f"{n:,}", f"{1000 * took:.1f} ms", *beside)
    with tempfile.TemporaryDirectory() as folder:
        for name, work in (("`save`", bridge.save), ("`load`", db.load)):
            row(name, "", f"{1000 * fastest(lambda work=work: work(folder), 1)[1]:.1f} ms", "", "")
