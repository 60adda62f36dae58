"""What must hold for any data: in any units, in any order, and after saving."""

import tempfile

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import driftbridge as db

pytestmark = pytest.mark.filterwarnings("ignore::driftbridge.DriftbridgeWarning")
SEEDS, UNITS = st.integers(0, 2**20), st.integers(-5, 5).map(lambda power: 10.0**power)
OFFSETS, SIZES = st.floats(-1e5, 1e5), st.integers(1, 4)
FEW = settings(max_examples=6)


def clouds(seed, d, n=60):
    random = np.random.default_rng(seed)
    return random.normal(size=(n, d)), random.gamma(3, size=(n + 7, d)) @ (np.eye(d) + 0.3)


@given(SEEDS, st.floats(0.02, 0.98), st.permutations(["velocity", "target", "source"]))
def test_any_round_of_conversions_comes_back(seed, t, names):
    x, value = torch.tensor(clouds(seed, 2)[0]).chunk(2)
    for path in (db.Line(), db.Noising()):
        found = value
        for known, wanted in zip(names, [*names[1:], names[0]], strict=True):
            found = path.convert(wanted, x, t, **{known: found})
        assert torch.allclose(found, value, atol=1e-6)


@FEW
@given(
    SEEDS,
    SIZES,
    UNITS,
    OFFSETS,
    st.sampled_from([{"method": "gaussian"}, {"method": "mixture"}, {"steps": 10}]),
)
def test_a_bridge_is_the_same_in_any_units(seed, d, unit, offset, options):
    x, y = clouds(seed, d)
    plain = db.fit(x, y, seed=0, **options).transport(x, seed=0)
    other = db.fit(unit * (x + offset), unit * (y + offset), seed=0, **options)
    assert (
        np.abs(other.transport(unit * (x + offset), seed=0) / unit - offset - plain).mean() < 0.03
    )


@FEW
@given(SEEDS, SIZES, UNITS, OFFSETS)
def test_a_density_changes_with_its_units_by_the_jacobian_alone(seed, d, unit, offset):
    rows = clouds(seed, d)[1]
    plain, other = (
        db.fit(x, steps=10, seed=0).log_prob(x[:5]) for x in (rows, unit * (rows + offset))
    )
    assert np.allclose(other + d * np.log(unit), plain, atol=0.01)


@given(SEEDS, SIZES, st.sampled_from([0, 0.1, 3]), st.sampled_from([None, 2]))
def test_a_plan_follows_its_rows_in_any_order(seed, d, epsilon, rho):
    x, y = clouds(seed, d)
    down, across = (np.random.default_rng(seed).permutation(len(z)) for z in (x, y))
    plain, mixed = (
        db.sinkhorn(*pair, epsilon, rho=rho if epsilon else None, tol=1e-6).matrix()
        for pair in ((x, y), (x[down], y[across]))
    )
    assert (plain[down][:, across] - mixed).abs().sum() < 1e-4


@given(SEEDS, SIZES)
def test_a_fit_does_not_depend_on_the_order_of_rows(seed, d):
    rows = (
        pd.DataFrame(np.vstack(clouds(seed, d)))
        .add_prefix("x")
        .assign(day=np.repeat([2, 5], [60, 67]))
    )
    mixed = rows.sample(frac=1, random_state=seed)
    first, second = (
        db.fit(each, time="day", method="gaussian", sigma=0).transport(each, stop=3)
        for each in (rows, mixed)
    )
    assert np.allclose(first.loc[mixed.index], second)


@FEW
@given(
    SEEDS,
    st.lists(st.text(min_size=1, max_size=8), min_size=2, max_size=2),
    st.sampled_from(["gaussian", "mixture", "neural"]),
)
def test_any_names_and_values_survive_saving(seed, words, method):
    x, y = (pd.DataFrame(z, columns=[f"a{words[0]}.", f"b{words[1]}."]) for z in clouds(seed, 2))
    model = db.fit(x, y, method=method, steps=2 if method == "neural" else None, seed=seed)
    with tempfile.TemporaryDirectory() as folder:
        model.save(folder)
        loaded = db.load(folder)
    assert loaded.report == model.report
    assert loaded.sample(5, 0.4, seed=1).equals(model.sample(5, 0.4, seed=1))
