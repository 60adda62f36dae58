"""The plain baseline: differentiate the mean cost of Euler paths, with Adam for 5 minutes.

It has a 3 × 128 MLP that starts at zero, 128 paths of 100 steps, clipped gradients, and a rate that
falls evenly from 0.003. Ours has its defaults.
"""

import time

import torch

import driftbridge as db
from benchmarks.common import heading, perceptron, row, seconds, timed
from benchmarks.control import TASKS
from benchmarks.problems import relative_error

SECONDS, STEPS = 300, 100


def baseline(task):
    torch.manual_seed(0)
    d, began = len(task.start), time.perf_counter()
    network = perceptron(d + 1, 128, 128, 128, d)
    for weight in network[-1].parameters():
        weight.data.zero_()
    optimiser = torch.optim.Adam(network.parameters(), fused=True)

    def control(x, t):
        return network(torch.cat([x, x.new_full((len(x), 1), t)], 1))

    while (spent := (time.perf_counter() - began) / SECONDS) < 1:
        x, paid = task.start.expand(128, -1), 0
        for t in (k / STEPS for k in range(STEPS)):
            u = control(x, t)
            paid = (
                paid
                + (u.square().sum(1) / 2 + (task.cost.running(x, t) if task.cost.running else 0))
                / STEPS
            )
            x = x + (task.reference.function(x, t) + u) / STEPS + torch.randn_like(x) / STEPS**0.5
        optimiser.zero_grad()
        (paid + task.cost.terminal(x)).mean().backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.param_groups[0]["lr"] = 3e-3 * (1 - spent)
        optimiser.step()
    return control


def run(data, names=("Quadratic, hard, d = 20", "Double well, d = 10")):
    heading("Against backpropagation", "Problem", "Its error in 300 s", "Ours", "Time")
    for name in names:
        task = TASKS[name]()
        steer, took = timed(
            lambda task=task: db.solvers.control(*task[:3], method="neural", seed=0)
        )
        row(
            name,
            f"{relative_error(task, baseline(task)):.3%}",
            f"{relative_error(task, steer.control):.3%}",
            seconds(took),
        )
