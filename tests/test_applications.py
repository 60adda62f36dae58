"""Rare events, samplers and option prices, against known answers and QuantLib."""

import math

import pytest
import QuantLib as ql
import torch
from helpers import MIXTURE, tensor
from scipy.stats import norm

import driftbridge as db


@pytest.mark.parametrize(("d", "options"), [(1, {}), (4, {"steps": 1000})])
def test_an_event_of_one_in_a_billion(d, options):
    level = norm.isf(1e-9) * math.sqrt(d * (1 - math.exp(-2)) / 2)
    found = db.rare_event(
        db.Diffusion(lambda x, t: -x),
        lambda x: x.sum(1) > level,
        torch.zeros(d),
        n=5000,
        seed=0,
        **options,
    )
    assert abs(found.probability / 1e-9 - 1) < 4 * found.relative_stderr < 0.25
    assert found.interval[0] < found.probability < found.interval[1]


def test_both_routes_into_a_set_are_counted():
    found = db.rare_event(db.Brownian(1), lambda x: x[:, 0].abs() > 5, [0.0], n=4000, seed=0)
    assert abs(found.probability / (2 * norm.sf(5)) - 1) < 4 * found.relative_stderr < 0.2
    with pytest.raises(db.InputError, match="boolean"):
        db.rare_event(db.Brownian(1), lambda x: x[:, 0] - 5, [0.0])


def test_a_sampler_finds_the_constant_and_the_shares_of_the_modes():
    draws = db.Sampler(lambda x: MIXTURE.log_prob(x) + 700, 2, seed=0).sample(
        3000, steps=100, seed=0
    )
    assert abs(draws.log_z - 700) < 4 * draws.log_z_stderr < 0.05
    assert (draws.weights @ draws.x.double() - tensor([0.45, 0.7])).norm() < 0.12
    assert db.metrics.discrepancy(draws.x, MIXTURE.sample(3000, 0)) < 4


def test_a_sampler_finds_a_far_and_narrow_density_in_more_dimensions():
    centre, width = torch.tensor([30.0, 0, -5, 2]), torch.tensor([0.05, 3, 1, 0.3])
    sampler = db.Sampler(lambda x: -((x - centre) / width).pow(4).sum(1), 4, steps=300, seed=0)
    draws = sampler.sample(2000, steps=100, seed=0)
    truth = 4 * math.log(2 * math.gamma(1.25)) + float(width.log().sum())
    assert abs(draws.log_z - truth) < 4 * draws.log_z_stderr < 0.08
    assert ((draws.resample(2000, 0).mean(0) - centre) / width).abs().max() < 0.1


PAYOFFS = {
    "call": (lambda s, k: (s - k).clamp(min=0), lambda k: ql.PlainVanillaPayoff(ql.Option.Call, k)),
    "put": (lambda s, k: (k - s).clamp(min=0), lambda k: ql.PlainVanillaPayoff(ql.Option.Put, k)),
    "digital": (lambda s, k: s > k, lambda k: ql.CashOrNothingPayoff(ql.Option.Call, k, 1)),
}


def black(kind, strike, spot, variance, rate, dividend=0.0):
    """QuantLib's price and delta, from the integrals of σ², r and q."""
    formula = ql.BlackCalculator(
        PAYOFFS[kind][1](strike), spot * math.exp(rate - dividend), variance**0.5, math.exp(-rate)
    )
    return formula.value(), formula.delta(spot)


@pytest.mark.parametrize("kind", PAYOFFS)
@pytest.mark.parametrize(("strike", "maturity"), [(105, 1), (70, 4), (101, 0.02)])
def test_prices_are_quantlibs(kind, strike, maturity):
    option = db.Option(
        lambda s: PAYOFFS[kind][0](s, strike),
        100,
        maturity,
        volatility=0.3,
        rate=0.05,
        dividend=0.01,
    )
    for spot, t in ((100, 0), (102, maturity / 2)):
        left = maturity - t
        price, delta = black(kind, strike, spot, 0.09 * left, 0.05 * left, 0.01 * left)
        assert float(option.price(spot, t)) == pytest.approx(price, abs=1e-3)
        assert float(option.delta(spot, t)) == pytest.approx(delta, abs=1e-4)


def test_rates_and_volatility_may_change_and_a_payoff_may_be_negative():
    market = {"volatility": lambda t: 0.1 + 0.2 * t, "rate": lambda t: 0.08 * t}
    price, delta = black("call", 110, 100, (0.5**3 - 0.1**3) / 0.6, 0.16)
    call = db.Option(lambda s: (s - 110).clamp(min=0), 100, 2, **market)
    assert float(call.price(100)) == pytest.approx(price, abs=1e-3)
    assert float(call.delta(100)) == pytest.approx(delta, abs=1e-4)
    forward = db.Option(lambda s: s - 130, (80, 120), 2, **market)
    assert (forward.price([80, 120]) - tensor([80, 120]) + 130 * math.exp(-0.16)).abs().max() < 1e-3


def test_the_grids_control_prices_a_far_strike_by_monte_carlo():
    call = db.Option(lambda s: (s - 300).clamp(min=0), 100, 1, volatility=0.2, rate=0.05)
    found = db.feynman_kac(
        call.reference, call.cost, [math.log(100)], control=call.control, n=2000, seed=0
    )
    assert (
        abs(found.desirability / black("call", 300, 100, 0.04, 0.05)[0] - 1)
        < 4 * found.log_stderr
        < 0.08
    )


@pytest.mark.parametrize("strike", [100, 220])
def test_a_geometric_basket_is_an_option_on_one_asset(strike):
    sigma = tensor([0.2, 0.3, 0.25, 0.15, 0.2])
    variance = float(0.4 * sigma.sum() ** 2 + 0.6 * sigma.square().sum()) / 25
    price, delta = black(
        "call", strike, 100, variance, 0.03, (float(sigma.square().mean()) - variance) / 2
    )
    found = db.basket(
        lambda s: (s.log().mean(1).exp() - strike).clamp(min=0),
        [100] * 5,
        1,
        volatility=sigma,
        correlation=0.4,
        rate=0.03,
        n=20_000,
        seed=0,
    )
    assert abs(found.price - price) < 4 * found.stderr < 0.05 * price
    assert ((found.delta - delta / 5).abs() < 4 * found.delta_stderr).all()
