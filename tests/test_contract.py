"""What every bridge solver owes: the Gaussian bridge's joint law, forward and backward.

σ is not 1, the span is not (0, 1) and the covariances do not commute, since the defaults hide
errors of units and of order. A new solver joins by an entry in SOLVERS.
"""

from functools import cache

import pytest
import torch
from helpers import REFERENCES, SOURCE, TARGET, cross, relative

import driftbridge as db

TIMES, MIDDLE = (0.25, 1.5), 0.7


def matched(law, n, seed):
    """A sample with exactly the law's moments, so that only a solver's own error remains."""
    z = torch.randn(n, 2, generator=torch.Generator().manual_seed(seed)).double()
    z = (z - z.mean(0)) @ torch.linalg.cholesky(cross(z, z)).inverse().T
    return law.mean + z @ torch.linalg.cholesky(law.cov).T


X0, X1 = matched(SOURCE, 3000, 1), matched(TARGET, 2500, 2)


def opaque(reference):
    """The same reference, with nothing to show that it is linear."""
    return db.Diffusion(reference.drift, reference.noise if reference.sigma else 0)


SOLVERS = {
    "gaussian": lambda reference: db.solvers.gaussian(SOURCE, TARGET, reference, TIMES),
    "cloud": lambda reference: db.solvers.cloud(X0, X1, reference, TIMES),
    "neural": lambda reference: db.solvers.neural(X0, X1, reference, TIMES, steps=300, seed=0),
    "mixture": lambda reference: db.solvers.mixture(X0, X1, reference, TIMES, seed=0),
    "grid": lambda reference: db.solvers.grid(SOURCE, TARGET, reference, TIMES, shape=96),
    "grid of samples": lambda reference: db.solvers.grid(X0, X1, reference, TIMES, shape=96),
    "grid scheme": lambda reference: db.solvers.grid(SOURCE, TARGET, opaque(reference), TIMES),
}
PROBLEMS = REFERENCES | {"noiseless": db.Brownian(0)}


@cache
def solve(solver, problem):
    return SOLVERS[solver](PROBLEMS[problem])


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("solver", SOLVERS)
def test_paths_have_the_bridges_law(solver, problem, backward):
    if problem == "noiseless" and solver.startswith(("mixture", "grid")):
        with pytest.raises(db.InputError, match="needs a reference with noise"):
            solve(solver, problem)
        return
    process, truth = solve(solver, problem), solve("gaussian", problem).field
    times = [TIMES[0], MIDDLE, TIMES[1]][:: -1 if backward else 1]
    paths = process.paths(matched(TARGET if backward else SOURCE, 5000, 3), times, seed=0)
    for t, x in zip(times, paths, strict=True):
        law = truth.marginal(t)
        assert (x.mean(0) - law.mean).norm() < 0.06
        assert relative(cross(x, x), law.cov) < 0.07
    first, last = (paths[-1], paths[0]) if backward else (paths[0], paths[-1])
    assert (cross(first, last) - truth.cross).norm() < 0.05


@pytest.mark.parametrize("problem", REFERENCES)
@pytest.mark.parametrize("solver", [name for name in SOLVERS if name != "gaussian"])
def test_fields_are_the_bridges(solver, problem):
    process, truth = solve(solver, problem), solve("gaussian", problem)
    x = truth.sample(500, MIDDLE, seed=0)
    for quantity in ("drift", "backward_drift", "velocity", "control", "score"):
        found, wanted = (getattr(p, quantity)(x, MIDDLE) for p in (process, truth))
        assert relative(found, wanted) < (0.15 if quantity == "score" else 0.08), quantity


@pytest.mark.parametrize("method", ["euler", "heun", "rk4"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_every_method_reaches_both_ends(solver, method):
    process = solve(solver, "ou")
    for x, law, ends in ((X0, TARGET, TIMES), (X1, SOURCE, TIMES[::-1])):
        end = process.transport(x[:400], *ends, method=method, steps=16, seed=0)
        assert (end.mean(0) - law.mean).norm() < 0.25
        assert relative(cross(end, end), law.cov) < 0.3


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_seed_fixes_the_draw_and_leaves_global_state_alone(solver):
    process, before = solve(solver, "brownian"), torch.get_rng_state()
    first, again, other = (process.sample(20, MIDDLE, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
