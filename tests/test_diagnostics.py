"""Reversal, the probability flow, path integrals, residuals, and the theory's equivalences."""

import math

import pytest
import torch
from helpers import REFERENCES, SOURCE, TARGET, cross, relative, tensor

import driftbridge as db

BRIDGES = {name: db.solvers.gaussian(SOURCE, TARGET, each) for name, each in REFERENCES.items()}
ACTIONS = {
    "brownian": (9.378515538, 9.174978111, 0.2035374264, 0),
    "ou": (12.17777738, 12.65822938, 0.2195479931, -0.7),
    "vp": (4.330787791, 4.736716717, 0.619071074, -1.025),
}


def only_functions(bridge, *names):
    functions = {name: getattr(bridge, name) for name in names}
    return db.Process(db.Formula(bridge.reference, bridge.times, **functions), bridge.source)


@pytest.mark.parametrize("name", REFERENCES)
def test_the_reversal_runs_from_the_target_to_the_source(name):
    bridge = db.solvers.gaussian(SOURCE, TARGET, REFERENCES[name], (0.25, 1.5))
    reverse = only_functions(bridge, "drift", "score").reversed()
    # Only the reversed drift and noise are used, so they are what is tested.
    x = TARGET.sample(6000, 0)
    end = db.integrate(
        reverse.drift, x, (0.25, 1.5), noise=reverse.reference.noise, steps=60, seed=0
    ).states[-1]
    assert (cross(end, x) - bridge.field.cross).norm() < 0.05
    assert relative(cross(end, end), SOURCE.cov) < 0.06
    early = bridge.reversed().sample(6000, 0.5, seed=0)
    assert (early.mean(0) - bridge.field.marginal(1.25).mean).norm() < 0.06
    assert torch.allclose(reverse.reversed().control(x, 0.6), bridge.control(x, 0.6))


@pytest.mark.parametrize("name", REFERENCES)
def test_the_probability_flow_has_the_marginals_and_gives_the_likelihood(name):
    process, x = only_functions(BRIDGES[name], "drift", "backward_drift"), SOURCE.sample(200, 0)
    end = process.probability_flow().transport(x, tol=1e-6)
    assert torch.allclose(TARGET.whiten(end).norm(dim=1), SOURCE.whiten(x).norm(dim=1), atol=1e-4)
    for at in (0.4, 1):
        truth = BRIDGES[name].field.marginal(at).log_prob(end)
        assert (process.log_prob(end, at, tol=1e-6) - truth).abs().max() < 1e-3


def test_a_source_that_is_not_the_bridges_own_has_no_likelihood():
    with pytest.raises(db.InputError, match="not the one"):
        db.Process(BRIDGES["ou"].field, TARGET).log_prob(TARGET.mean[None])


def test_a_learned_bridge_has_a_likelihood_once_its_source_has_a_density():
    bridge = db.solvers.neural(
        SOURCE.sample(3000, 0), TARGET.sample(3000, 1), db.Brownian(0.8), steps=20, seed=0
    )
    x = TARGET.sample(100, 2)
    assert (db.Process(bridge.field, SOURCE).log_prob(x) - TARGET.log_prob(x)).abs().mean() < 0.1


@pytest.mark.parametrize("name", REFERENCES)
def test_the_action_and_the_kl_have_their_worked_values(name):
    found = db.diagnostics.action(BRIDGES[name], n=20_000, seed=0)
    for estimate, truth in zip(found, ACTIONS[name], strict=True):
        assert abs(estimate.value - truth) <= 4 * estimate.stderr < 0.15
    kl = db.diagnostics.kl(BRIDGES[name], n=20_000, seed=1)
    assert abs(kl.value - (ACTIONS[name][0] - 0.1851938074)) < 4 * kl.stderr < 0.15


def test_the_kl_between_two_controls():
    # Under the drift −x from its stationary law, the controls differ by 2x/σ: KL = 2 E x² T / σ².
    reference = db.Brownian(0.5)
    first, second = (
        db.Process(
            db.Formula(reference, (1, 4), drift=lambda x, t, k=k: k * x), db.Normal([0.0], 0.125)
        )
        for k in (-1, 1)
    )
    for other in (second, lambda x, t: 2 * x):
        found = db.diagnostics.kl(first, other, seed=0)
        assert abs(found.value - 3) < 4 * found.stderr < 0.2
    with pytest.raises(db.InputError, match="differ in their noise"):
        db.diagnostics.kl(BRIDGES["brownian"], BRIDGES["vp"])


def independent(sigma):
    """Bridge matching from N(0, 1) to N(0, 1) on independent pairs, solved exactly."""

    def variance(t):
        return (1 - t) ** 2 + t**2 + sigma**2 * t * (1 - t)

    def drift(x, t):
        return x * (2 * t - 1 - sigma**2 * t) / variance(t)

    field = db.Formula(db.Brownian(sigma), drift=drift, score=lambda x, t: -x / variance(t))
    return db.Process(field, db.Normal(tensor([0])))


def test_diagnostics_pass_the_bridge_and_catch_each_kind_of_impostor():
    for bridge in (BRIDGES["vp"], db.solvers.grid(SOURCE, TARGET, REFERENCES["ou"], shape=80)):
        found = db.diagnostics.check(bridge, SOURCE, TARGET, seed=0)
        assert max(found["hjb"], found["fokker_planck"]) < 1e-3
        for key in ("forward", "backward", "disagreement"):
            assert found[key]["distance"] < 4 * found[key]["floor"] + 0.02
    # The right marginals, but not the least control.
    found = db.diagnostics.residuals(independent(0.5), 0.5, seed=0)
    assert found["fokker_planck"] < 1e-3 < 0.3 < found["hjb"]
    # A bridge to somewhere else.
    found = db.diagnostics.marginal_errors(BRIDGES["ou"], SOURCE, db.Normal(TARGET.mean), seed=0)
    assert found["forward"]["distance"] > 3 * found["forward"]["floor"]
    # Two directions from different bridges.
    other = db.solvers.gaussian(SOURCE, TARGET, db.OrnsteinUhlenbeck(3, 0.8))
    mixed = db.Process(
        db.Formula(
            db.Brownian(0.8), drift=BRIDGES["brownian"].drift, backward_drift=other.backward_drift
        )
    )
    found = db.diagnostics.check(mixed, SOURCE, TARGET, seed=0)
    assert found["fokker_planck"] > 0.1
    assert found["disagreement"]["distance"] > 3 * found["disagreement"]["floor"]


@pytest.mark.parametrize(("total", "kl"), [(1, 1.19), (4, 0.037), (10.05, 8.6e-5)])
def test_a_diffusion_model_is_the_bridge_whose_control_vanishes(total, kl):
    reference = db.VariancePreserving(0.1, 2 * total - 0.1)
    bridge = db.solvers.grid(db.Normal(tensor([2]), 0.25), db.Normal(tensor([0])), reference)
    assert bridge.report["kl"] == pytest.approx(kl, rel=0.02)


def test_without_noise_the_bridge_is_optimal_transport_on_straight_paths():
    x, errors = SOURCE.sample(300, 0), []
    end = db.solvers.gaussian(SOURCE, TARGET, db.Brownian(0)).transport(x)
    rows, columns = db.sinkhorn(x, end, 0).pairs(seed=0)
    assert torch.equal(rows, columns)
    for sigma in (1, 0.1, 0.01):
        paths = db.solvers.gaussian(SOURCE, TARGET, db.Brownian(sigma)).paths(
            x, (0, 0.5, 1), seed=0
        )
        errors.append(relative(paths, torch.stack([x, (x + end) / 2, end])) / sigma)
    assert errors == pytest.approx([errors[0]] * 3, rel=0.25)  # the gap is in proportion to σ


def test_flow_matching_on_independent_pairs_is_a_transport_but_not_the_bridge():
    flow = db.solvers.exact_flow(db.Mixture([db.Normal(tensor([0]))]))
    x = tensor([[-1], [1]])  # the flow is linear, so these two give its mean square
    solution = db.integrate(flow.velocity, x, running=lambda x, t: flow.velocity(x, t)[:, 0] ** 2)
    assert relative(solution.states[-1], x) < 1e-4
    assert float(solution.integrals[-1].mean()) == pytest.approx(2 - math.pi / 2, rel=1e-4)
    law = db.Normal(tensor([0]))
    assert db.solvers.gaussian(law, law, db.Brownian(0)).velocity(x, 0.2).abs().max() < 1e-12
    correlations = [
        float(db.solvers.gaussian(law, law, db.Brownian(s)).field.cross) for s in (0.01, 100)
    ]
    assert correlations == pytest.approx([0.99995, 0.0001], abs=1e-7)
