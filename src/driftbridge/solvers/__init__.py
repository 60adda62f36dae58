"""Solvers. Each takes tensors and returns a `Process`."""

from driftbridge.solvers.bridges import neural
from driftbridge.solvers.closed_form import cloud, gaussian
from driftbridge.solvers.flows import exact_flow, flow, meanflow, reflow

__all__ = ["cloud", "exact_flow", "flow", "gaussian", "meanflow", "neural", "reflow"]
