"""Optimal controls and Feynman–Kac estimates, against closed forms and each other."""

import math

import pytest
import torch
from helpers import SOURCE, TARGET, relative, tensor
from scipy.integrate import solve_ivp
from scipy.stats import norm

import driftbridge as db

F, Q, G = tensor([[0, 1], [-1, -0.5]]), tensor([1, 0.5]), tensor([2, 1])
SPRING = db.Diffusion(lambda x, t: x @ F.T, 0.8)
BOWL = db.Cost(lambda x, t: x.square() @ Q / 2, lambda x: x.square() @ G / 2)
X = tensor([[0.5, -0.25]])
VALUE, CONTROL = 0.6834286872, tensor([[-0.452934715, 0.03609955296]])  # at X and t = 0.3


@pytest.mark.parametrize(
    ("method", "tolerance"), [(None, 1e-9), ("grid", 1e-3), ("path integral", 0.1)]
)
def test_the_regulator_has_its_worked_values(method, tolerance):
    steer = db.solvers.control(SPRING, BOWL, X[0], method=method, paths=60_000, seed=0)
    assert steer.report["method"] == (method or "riccati")
    assert float(steer.value(X, 0.3)) == pytest.approx(VALUE, rel=tolerance)
    assert float(steer.value(X, 0)) == pytest.approx(0.8480439988, rel=tolerance)
    assert relative(steer.control(X, 0.3), CONTROL) < tolerance


def test_riccati_takes_offsets_changing_terms_and_noise_in_one_coordinate():
    noise = tensor([[0], [0.7]])
    reference = db.Diffusion(lambda x, t: (1 + t) * x @ F.T + tensor([0.2, -1]), noise)
    cost = db.Cost(lambda x, t: (x[:, 0] - t.sin()).square(), lambda x: x[:, 0] + 3)
    steer = db.solvers.control(reference, cost, X[0], (1, 3))

    def rates(t, y):
        p = tensor(y[:9]).view(3, 3)
        drift = torch.zeros(3, 3).double()
        aim = tensor([1, 0, -math.sin(t)])
        drift[:2] = torch.cat([(1 + t) * F, tensor([[0.2], [-1]])], 1)
        spread = tensor([0, 0.49, 0]).diag()
        change = drift.T @ p + p @ drift - p @ spread @ p + 2 * aim.outer(aim)
        return [*(-change).flatten().tolist(), -float((spread @ p).trace()) / 2]

    found = solve_ivp(rates, (3, 1.37), [0, 0, 1, 0, 0, 0, 1, 0, 6, 0], rtol=1e-11, atol=1e-12).y[
        :, -1
    ]
    p, z = tensor(found[:9]).view(3, 3), tensor([0.5, -0.25, 1])
    assert steer.report["method"] == "riccati"
    assert float(steer.value(X, 1.37)) == pytest.approx(float(z @ p @ z) / 2 + found[9], rel=1e-6)
    assert relative(steer.control(X, 1.37), -0.7 * (p @ z)[None, 1:2]) < 1e-6
    paid = db.expected_cost(reference, cost, X[0], (1, 3), control=steer, n=2000, seed=0)
    assert abs(paid.value - float(steer.value(X, 1))) < 4 * paid.stderr


def test_a_steep_cost_is_simulated_stably():
    steer = db.solvers.control(
        db.Brownian(1), db.Cost(terminal=lambda x: 1e6 * (x[:, 0] - 1) ** 2), [0.0]
    )
    assert float((steer.sample(2000, seed=0) - 1).std()) == pytest.approx(2e6**-0.5, rel=0.1)


def test_an_unstable_system_is_held_by_the_steady_gain():
    cost = db.Cost(running=lambda x, t: x[:, 0] ** 2)
    steer = db.solvers.control(db.Diffusion(lambda x, t: 3 * x), cost, [1.0], (0, 10))
    assert float(steer.control([[1.0]], 0)) == pytest.approx(-3 - 11**0.5, rel=1e-6)


@pytest.mark.parametrize("method", ["riccati", "grid"])
def test_a_cost_that_lasts_a_moment_is_seen(method):
    # It weighs 100 × 0.01 = 1, at a time when the free state is N(0, ½).
    cost = db.Cost(running=lambda x, t: 100 * x[:, 0] ** 2 * ((t - 0.5).abs() < 0.005))
    steer = db.solvers.control(db.Brownian(1), cost, [0.0], method=method)
    assert float(steer.value([[0.0]], 0)) == pytest.approx(math.log(2) / 2, rel=0.1)


def test_the_grid_finds_a_far_reward_and_knows_where_nothing_is_allowed():
    steer = db.solvers.control(
        db.Brownian(1), db.Cost(terminal=lambda x: 1e2 * (x[:, 0] < 8)), [0.0]
    )
    assert float(steer.value([[0.0]], 0)) == pytest.approx(-norm.logsf(8), rel=1e-3)
    forbidding = db.Cost(terminal=lambda x: 1 / (x[:, 0] > 1))
    steer = db.solvers.control(db.Diffusion(sigma=lambda t: t), forbidding, [0.0])
    assert steer.value([[0.0]], 1) == math.inf
    assert steer.control([[0.0]], 0) == 0
    blind = db.solvers.control(
        db.Brownian(0.1), forbidding, [0.0], method="path integral", paths=64
    )
    with pytest.warns(db.DriftbridgeWarning, match="collapsed"):
        blind.control([[0.0]], 0)


def test_a_bump_that_only_the_optimal_paths_meet_is_not_taken_for_a_quadratic():
    cost = db.Cost(
        lambda x, t: 5.0 * ((x[:, 0] - 6).abs() < 0.3), lambda x: 4 * (x[:, 0] - 9).square()
    )
    assert db.solvers.control(db.Brownian(1), cost, [0.0]).report["method"] == "grid"


@pytest.mark.parametrize(
    ("method", "steps", "tolerance"),
    [("adjoint", 1200, 0.05), ("weighted", 800, 0.2), ("neural", 800, 0.05)],
)
def test_each_network_learns_the_regulator_from_a_spread_of_starts(method, steps, tolerance):
    reference = db.Diffusion(SPRING.function, [[0.8, 0.3], [0, 0.6]])
    start = db.Normal([0.5, 0], 0.5)
    exact = db.solvers.control(reference, BOWL, start)
    steer = db.solvers.control(reference, BOWL, start, method=method, steps=steps, seed=0)
    x = exact.sample(500, 0.5, seed=0)
    assert relative(steer.control(x, 0.5), exact.control(x, 0.5)) < tolerance
    assert (steer.value(x[:4], 0.5) - exact.value(x[:4], 0.5)).abs().max() < 0.03


def test_the_default_network_shares_mass_between_wells_that_gradients_cannot_compare():
    # The cost steps up between the wells, so it is flat wherever a path ends.
    reference = db.Diffusion(lambda x, t: -6 * x * (x.square() - 1))
    cost = db.Cost(terminal=lambda x: 2 * (40 * x[:, 0]).sigmoid())
    steer = db.solvers.control(reference, cost, [0.0], method="neural", steps=800, seed=0)
    for process in (steer, db.solvers.control(reference, cost, [0.0])):
        assert float((process.sample(4000, seed=0) < 0).double().mean()) == pytest.approx(
            0.88, abs=0.04
        )


def test_a_bridge_is_the_control_for_its_own_terminal_cost():
    reference = db.OrnsteinUhlenbeck(0.7, 0.8)
    target = db.Mixture([db.Normal(tensor([-1]), 0.2), db.Normal(tensor([1.5]), 0.3)])
    bridge = db.solvers.grid(db.Normal(tensor([0]), 0.5), target, reference)
    cost = db.Cost(terminal=lambda x: bridge.field.behind(x, 1)[0] - target.log_prob(x))  # log φ̂/π
    steer = db.solvers.control(reference, cost, bridge.source)
    for t in (0, 0.5, 0.9):
        x = bridge.sample(200, t, seed=0)
        assert relative(steer.control(x, t), bridge.control(x, t)) < 2e-3
    gaussian = db.solvers.gaussian(SOURCE, TARGET, reference)
    steer = db.solvers.control(reference, db.Cost(terminal=lambda x: gaussian.value(x, 1)), SOURCE)
    assert relative(steer.control(X, 0.3), gaussian.control(X, 0.3)) < 1e-8


def test_the_references_own_marginal_is_no_substitute_for_that_cost():
    target, free = db.Normal(tensor([2]), 0.25), db.Normal(tensor([0]), 2)
    cost = db.Cost(terminal=lambda x: free.log_prob(x) - target.log_prob(x))
    end = db.solvers.control(db.Brownian(1), cost, db.Normal(tensor([0]))).sample(40_000, seed=0)
    assert [float(end.mean()), float(end.var())] == pytest.approx([1.778, 0.272], abs=0.01)


def test_any_control_gives_the_same_mean_and_the_best_one_the_least_error():
    best, found = db.solvers.control(SPRING, BOWL, X[0]), []
    for control in (None, lambda x, t: 0.3 - x, best):
        found.append(db.feynman_kac(SPRING, BOWL, X[0], (0.3, 1), control=control, n=4000, seed=0))
        assert abs(found[-1].log_value + VALUE) < 4 * found[-1].log_stderr
    assert found[2].log_stderr < found[0].log_stderr / 5
    assert found[2].ess > 0.98 * 4000
    assert ((found[2].gradient - CONTROL[0] / 0.8).abs() < 4 * found[2].gradient_stderr).all()
    assert found[2].gradient_stderr.max() < 0.03


def test_the_bias_of_time_steps_is_estimated_apart():
    # Under dX = −2X dt + dB from 1, E exp(−3X) is that of a Gaussian.
    truth = -3 * math.exp(-2) + 9 * (1 - math.exp(-4)) / 8
    problem = db.OrnsteinUhlenbeck(2, 1), db.Cost(terminal=lambda x: 3 * x[:, 0]), [1.0]
    best = db.solvers.control(*problem)
    coarse, chosen = (
        db.feynman_kac(*problem, control=best, steps=n, n=40_000, seed=0) for n in (8, None)
    )
    assert abs(coarse.log_value - truth) > 5 * coarse.log_stderr
    assert coarse.log_bias == pytest.approx(coarse.log_value - truth, rel=0.5)
    assert chosen.interval(0.999)[0] < math.exp(truth) < chosen.interval(0.999)[1]


def test_a_wall_needs_no_gradient_and_shows_its_slow_bias():
    cost = db.Cost(running=lambda x, t: torch.where(x[:, 0] > 1, math.inf, 0))
    truth = 2 * norm.cdf(1) - 1
    found = db.feynman_kac(db.Brownian(1), cost, [0.0], steps=64, n=40_000, seed=0)
    assert found.log_bias == pytest.approx(found.log_value - math.log(truth), rel=0.35)
    assert math.exp(
        -float(db.solvers.control(db.Brownian(1), cost, [0.0], shape=512).value([[0.0]], 0))
    ) == pytest.approx(truth, rel=0.02)
    assert db.expected_cost(db.Brownian(1), cost, [0.0], n=100).value == math.inf


def test_a_jump_in_the_terminal_cost_has_a_gradient():
    cost = db.Cost(terminal=lambda x: torch.where(x[:, 0] > 1, 0, math.inf))
    found = db.feynman_kac(db.Brownian(1), cost, [0.0], seed=0)
    assert abs(found.gradient[0] - norm.pdf(1) / norm.sf(1)) < 4 * found.gradient_stderr[0] < 0.1


def test_the_plain_cost_of_a_control():
    # With u = 2 and σ = ½ the end is N(1, ¼): the cost is 2 for the control and 1.25 for x².
    cost = db.Cost(terminal=lambda x: x[:, 0] ** 2)
    found = db.expected_cost(db.Brownian(0.5), cost, [0.0], control=lambda x, t: 2 + 0 * x, seed=0)
    assert abs(found.value - 3.25) < 4 * found.stderr < 0.05
    with pytest.raises(db.InputError, match="control must have shape"):
        db.expected_cost(db.Brownian(0.5), cost, [0.0, 0], control=lambda x, t: x[:, :1])


@pytest.mark.parametrize(
    "terminal", [lambda x: 12 * x[:, 0], lambda x: 1 / (x[:, 0] > 9)], ids=["steep", "unreached"]
)
def test_collapsed_weights_warn_and_give_no_interval(terminal):
    with pytest.warns(db.DriftbridgeWarning, match="collapsed"):
        found = db.feynman_kac(db.Brownian(1), db.Cost(terminal=terminal), [0.0], n=2000, seed=0)
    assert found.interval() == (0, math.inf)
    assert found.log_stderr == math.inf


def test_a_huge_cost_stays_in_log_space():
    found = db.feynman_kac(
        db.Brownian(1), db.Cost(terminal=lambda x: 5000 + x[:, 0]), [0.0], n=4000, seed=0
    )
    assert abs(found.log_value + 4999.5) < 4 * found.log_stderr


@pytest.mark.parametrize("solve", [db.solvers.control, db.feynman_kac])
@pytest.mark.parametrize(
    ("reference", "cost", "cause"),
    [
        (
            db.Brownian(1),
            db.Cost(terminal=lambda x: x),
            r"At t = 1, the terminal cost must return one number",
        ),
        (
            db.Brownian(1),
            db.Cost(running=lambda x, t: x[:, 0].log()),
            r"running cost is nan at t = \S+, x = \[-",
        ),
        (db.Diffusion(lambda x, t: x.sqrt()), BOWL, r"drift is nan at t = 0, x = \[0.5, -0.25\]"),
        (
            db.Diffusion(lambda x, t: x[:, 0]),
            BOWL,
            "At t = 0, the drift must return a tensor of shape",
        ),
        (db.Diffusion(sigma=torch.eye(3)), BOWL, "sigma has 3 rows"),
        (db.Brownian(0), BOWL, "needs a reference with noise"),
        (db.Brownian(1), lambda x: x, "must be db.Cost"),
    ],
)
def test_a_bad_function_is_named_with_the_time_and_the_state(solve, reference, cost, cause):
    with pytest.raises(db.InputError, match=cause):
        solve(reference, cost, X[0])


@pytest.mark.parametrize(
    ("terminal", "method", "cause"),
    [
        (lambda x: -(x[:, 0] ** 2), None, "no minimum"),
        (lambda x: x[:, 0].abs(), "riccati", "needs a linear drift"),
        (lambda x: 1.0 * (x[:, 0] > 0), "adjoint", "finite, continuous"),
        (lambda x: x[:, 0] + math.inf, "neural", "Every path has an infinite cost"),
    ],
)
def test_a_method_that_cannot_work_says_why(terminal, method, cause):
    with pytest.raises(db.InputError, match=cause):
        db.solvers.control(db.Brownian(1), db.Cost(terminal=terminal), [0.0], method=method)
