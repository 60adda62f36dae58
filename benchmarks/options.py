"""`db.Option` against QuantLib's Black formula: spot 100, volatility 0.25, rate 0.05.

Strikes run from 60 to 160 and maturities from a week to five years. A digital pays 1. The variance
of plain Monte Carlo far out of the money is exact, since it would see too few payouts to measure.
"""

import math
from itertools import product
from statistics import median

import QuantLib as ql
import torch

import driftbridge as db
from benchmarks.common import heading, row, seconds, timed

KINDS = {
    "Call": (lambda s, k: (s - k).clamp(min=0), lambda k: ql.PlainVanillaPayoff(ql.Option.Call, k)),
    "Put": (lambda s, k: (k - s).clamp(min=0), lambda k: ql.PlainVanillaPayoff(ql.Option.Put, k)),
    "Digital": (lambda s, k: s > k, lambda k: ql.CashOrNothingPayoff(ql.Option.Call, k, 1)),
}


def both(kind, strike, maturity):
    ours, theirs = KINDS[kind]
    black = ql.BlackCalculator(
        theirs(strike),
        100 * math.exp(0.05 * maturity),
        0.25 * maturity**0.5,
        math.exp(-0.05 * maturity),
    )
    return black, *timed(
        lambda: db.Option(lambda s: ours(s, strike), 100, maturity, volatility=0.25, rate=0.05)
    )


def run(data):
    heading("Options", "Kind", "Worst price error / spot", "Worst delta error", "Median time")
    for kind in KINDS:
        found = []
        for strike, maturity in product((60, 85, 100, 103, 120, 160), (1 / 52, 0.25, 1, 5)):
            black, option, took = both(kind, strike, maturity)
            found.append(
                (
                    abs(option.price(100) - black.value()) / 100,
                    abs(option.delta(100) - black.delta(100)),
                    took,
                )
            )
        prices, deltas, times = zip(*found, strict=True)
        row(kind, f"{max(prices):.0e}", f"{max(deltas):.0e}", seconds(median(times)))
    heading("Far out of the money, one year", "Option", "Price", "Estimate", "Variance is less by")
    z = torch.linspace(-12, 12, 2_400_001, dtype=torch.float64)
    for kind, strike in (("Call", 200), ("Call", 300), ("Put", 45), ("Digital", 250)):
        black, option, _ = both(kind, strike, 1)
        paid = KINDS[kind][0](100 * (0.05 - 0.25**2 / 2 + 0.25 * z).exp(), strike) * math.exp(-0.05)
        plain = float((-z * z / 2).softmax(0) @ paid.double().square()) / black.value() ** 2 - 1
        found = db.feynman_kac(
            option.reference, option.cost, [math.log(100)], control=option.control, seed=0
        )
        row(
            f"{kind} at {strike}",
            f"{black.value():.4g}",
            f"{found.desirability:.4g}",
            f"{plain / (10_000 * found.log_stderr**2):,.0f}×",
        )
