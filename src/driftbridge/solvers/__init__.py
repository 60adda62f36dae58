"""Solvers. Each takes tensors and returns a `Process`."""

from driftbridge.solvers.bridges import neural
from driftbridge.solvers.closed_form import cloud, gaussian
from driftbridge.solvers.flows import exact_flow, flow, meanflow, reflow
from driftbridge.solvers.grids import grid
from driftbridge.solvers.mixtures import mixture
from driftbridge.solvers.steering.choosing import control

__all__ = [
    "cloud",
    "control",
    "exact_flow",
    "flow",
    "gaussian",
    "grid",
    "meanflow",
    "mixture",
    "neural",
    "reflow",
]
