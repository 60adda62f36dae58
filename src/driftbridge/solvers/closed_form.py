"""Bridges that need no training: between Gaussians, and between point clouds."""

from typing import Any

from driftbridge.errors import InputError
from driftbridge.interpolants import Interpolant, Pinned
from driftbridge.marginals import Normal, Points, as_cloud
from driftbridge.numerics.plans import Plan, sinkhorn
from driftbridge.numerics.progress import progress
from driftbridge.numerics.tensors import same_event
from driftbridge.potentials.cloud import CloudField
from driftbridge.potentials.gaussian import GaussianField
from driftbridge.process import Process
from driftbridge.references import Reference


def gaussian(source: Normal, target: Normal, reference: Reference, times: Any = (0, 1)) -> Process:
    """The Schrödinger bridge between two Gaussians, exactly.

    `report["kl"]` is its divergence from the reference, if that has noise. `field.cross` is
    Cov(X₀, X₁) and `field.marginal(t)` the law at time t.
    """
    if not (isinstance(source, Normal) and isinstance(target, Normal)):
        raise InputError("source and target must each be a db.Normal(mean, cov).")
    field = GaussianField(source, target, Pinned(reference, times))
    return Process(
        field, source, {"solver": "gaussian", "kl": field.kl() if reference.sigma else None}
    )


def cloud(
    x0: Any, x1: Any, reference: Reference, times: Any = (0, 1), *, tol: float = 1e-3
) -> Process:
    """The Schrödinger bridge between two point clouds, each a tensor or weighted `Points`.

    Every path ends on one of the given points. To reach new ones, use `neural`.
    `field.plan` is the plan, solved to a marginal error of `tol`.
    """
    source, interpolant = as_cloud(x0, "x0"), Pinned(reference, times)
    plan = bridge_plan(source, as_cloud(x1, "x1"), interpolant, tol)
    field = CloudField(plan, interpolant, source.x.shape[1:])
    return Process(field, source, {"solver": "cloud", "plan": plan_report(plan)})


def bridge_plan(source: Points, target: Points, interpolant: Interpolant, tol: float) -> Plan:
    """The bridge's law of the two ends: for a transition N(r x, q I), transport r·x at ε = q."""
    same_event(source.x, target.x)
    r, q = interpolant.reference.transition(*interpolant.times)
    with progress("Pairing"):
        return sinkhorn(
            r * source.x.double(), target.x, q, a=source.weights, b=target.weights, tol=tol
        )


def plan_report(plan: Plan) -> dict[str, Any]:
    """What a report says of a plan."""
    return {"rows": [len(plan.x), len(plan.y)], "error": plan.error, "iterations": plan.iterations}
