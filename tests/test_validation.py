"""Leaving one time out."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import wasserstein_distance

import driftbridge as db


def course(means):
    day = np.repeat([0, 1, 4], 300)
    x = np.repeat(means, 300) + 0.5 * torch.randn(900).numpy()
    return pd.DataFrame({"day": [f"Day {t}" for t in day], "x": x})


def test_the_earth_movers_distance_is_scipys():
    x, y = torch.randn(70), 2 * torch.rand(45)
    assert db.metrics.earth_mover(x + 1e3, y + 1e3) == pytest.approx(
        wasserstein_distance(x, y), rel=1e-3
    )


def test_each_method_scores_what_its_geometry_says():
    found = db.validate(course([0, 2, 8]), time="day", seed=0).scores.set_index("method")["W1"]
    assert found["previous snapshot"] == pytest.approx(2, abs=0.15)
    assert max(found["model"], found["static transport"], found["sampling floor"]) < 0.15


def test_the_held_out_time_is_never_seen_and_a_loss_is_said_plainly():
    cells = course([0, 0, 8])
    for data, time in ((cells, "day"), (cells["x"].to_numpy(), cells["day"])):
        found = db.validate(data, time=time, seed=0)
        assert found.means.at["model", "W1"] == pytest.approx(2, abs=0.15)
        assert "LOSES on W1 to previous snapshot" in str(found)


def test_a_counter_and_mixed_units_mean_the_same_in_every_fold():
    cells = course([0, 2, 8])
    typed = cells.assign(day=np.repeat(["0d", "24h", "4d"], 300), n=range(900))
    plain, other = (db.validate(each, time="day", seed=0).means for each in (cells, typed))
    assert np.allclose(plain, other, atol=0.02)


def test_two_times_are_too_few():
    with pytest.raises(db.InputError, match="at least three"):
        db.validate(course([0, 0, 0])[:600], time="day")
