"""Solvers. Each takes tensors and returns a `Process`."""

from driftbridge.solvers.closed_form import cloud, gaussian
from driftbridge.solvers.learned import flow, neural

__all__ = ["cloud", "flow", "gaussian", "neural"]
