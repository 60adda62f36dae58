"""Identities of the theory that no one solver's tests cover. docs/mathematics.md has the map."""

import pytest
import torch
from helpers import MIXTURE, SOURCE, TARGET, relative, tensor
from torch.autograd.functional import jacobian

import driftbridge as db

WELLS = db.Diffusion(lambda x, t: x - x**3, sigma=0.8)
COST = db.Cost(lambda x, t: 0.3 * x[:, 0].cos(), lambda x: (x[:, 0] - 1).square())
X = tensor([[0.5, -0.25]])


def test_the_value_obeys_bellmans_principle():
    whole = db.solvers.control(WELLS, COST, [-0.5], times=(0, 1.5))
    rest = db.Cost(COST.running, lambda x: whole.value(x, 0.6))
    early = db.feynman_kac(WELLS, rest, [-0.5], (0, 0.6), n=20_000, seed=0)
    assert -early.log_value == pytest.approx(float(whole.value([-0.5], 0)), abs=0.015)


def test_the_value_solves_the_hamiltonian_form_of_its_equation():
    reference = db.Diffusion(lambda x, t: x @ tensor([[0, -1], [1, -0.5]]).to(x), 0.8)
    cost = db.Cost(lambda x, t: x.square().sum(1) / 2, lambda x: x[:, 0] ** 2)
    steer, h = db.solvers.control(reference, cost, X[0]), 1e-2
    ahead, behind = (steer.value(X + sign * h * torch.eye(2), 0.3) for sign in (1, -1))
    slope = (ahead - behind) / (2 * h)
    laplacian = (ahead + behind - 2 * steer.value(X, 0.3)).sum() / h**2
    rate = (steer.value(X, 0.3 + h) - steer.value(X, 0.3 - h)) / (2 * h)
    energy = db.Mechanics(reference, cost).hamiltonian(X, -slope[None], 0.3)
    assert float(rate + 0.8**2 / 2 * laplacian) == pytest.approx(float(energy), abs=1e-3)


def test_a_price_solves_the_black_scholes_equation():
    option = db.Option(lambda s: (s - 90).abs().sqrt(), (80, 120), 1, volatility=0.3, rate=0.05)
    price, delta = option.price(100, 0.4), option.delta(100, 0.4)
    theta = (option.price(100, 0.45) - option.price(100, 0.35)) / 0.1
    gamma = (option.delta(102, 0.4) - option.delta(98, 0.4)) / 4
    rest = 0.05 * 100 * delta + 0.3**2 / 2 * 100**2 * gamma - 0.05 * price
    assert float(-theta) == pytest.approx(float(rest), rel=0.01)


def test_the_second_potential_is_spread_forward_by_the_reference():
    bridge = db.solvers.gaussian(SOURCE, TARGET, db.Brownian(0.8))

    def log_second(x, t):  # p = φ φ̂, and the value is −log φ
        return bridge.log_prob(x, t) + bridge.value(x, t)

    axis = torch.linspace(-7, 7, 200, dtype=torch.float64)
    nodes = torch.cartesian_prod(axis, axis)
    kernel = db.Normal(X[0], 0.8**2 * 0.3).log_prob(nodes)
    spread = (kernel + log_second(nodes, 0)).logsumexp(0) + 2 * (axis[1] - axis[0]).log()
    assert float(spread) == pytest.approx(float(log_second(X, 0.3)), abs=1e-6)


def test_the_flows_jacobian_gives_its_inverse_and_its_density():
    flow = db.solvers.exact_flow(MIXTURE)
    end = flow.transport(X, tol=1e-8)
    there = jacobian(lambda x: flow.transport(x[None], tol=1e-8)[0], X[0])
    back = jacobian(lambda x: flow.transport(x[None], 1, 0, tol=1e-8)[0], end[0])
    assert relative(there @ back, torch.eye(2)) < 1e-4
    pushed = db.Normal.standard(2).log_prob(X) - there.logdet()
    assert float(pushed) == pytest.approx(float(MIXTURE.log_prob(end)), abs=1e-4)


def test_the_velocity_moves_every_mean_as_the_random_line_does():
    flow = db.solvers.exact_flow(MIXTURE)
    noise = torch.randn(200_000, 2)
    data = MIXTURE.sample(200_000)
    x = 0.4 * noise + 0.6 * data
    slope = torch.stack([x[:, 0].cos() * x[:, 1], x[:, 0].sin()], 1)  # of sin(x₀) · x₁
    moves = [(slope * velocity).sum(1).mean() for velocity in (data - noise, flow.velocity(x, 0.6))]
    assert float(moves[0]) == pytest.approx(float(moves[1]), abs=0.01)


def test_guidance_adds_the_gradient_of_a_classifier():
    flow, t = db.solvers.exact_flow(MIXTURE), 0.3

    def log_posterior(x):
        parts = (
            db.Normal(t * c.mean, t**2 * c.cov + (1 - t) ** 2 * torch.eye(2))
            for c in MIXTURE.components
        )
        return (
            torch.cat([part.log_prob(x) for part in parts]) + MIXTURE.weights.log()
        ).log_softmax(0)[0]

    added = flow.given(0, guidance=3).score(X, t) - flow.score(X, t)
    assert relative(added, 3 * jacobian(log_posterior, X)) < 1e-6
