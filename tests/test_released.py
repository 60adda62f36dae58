"""Runs that a released version saved must open, whole, in every later one."""

import json
import re

import numpy as np
import pytest
from runs.make import FOLDER, findings

import driftbridge as db
from driftbridge.model.saved import SAVED


@pytest.mark.parametrize("run", sorted(FOLDER.iterdir()), ids=lambda run: run.name)
def test_a_run_gives_the_numbers_that_it_gave_when_it_was_saved(run):
    model = db.load(run, device="cpu")
    for found, expected in zip(
        findings(model), json.loads((run / "expected.json").read_text()), strict=True
    ):
        assert np.allclose(found, expected, rtol=1e-3, atol=1e-4)
    assert len(model.sample(3, seed=0, steps=2)) == 3
    assert "Features" in str(model.report) or model.schema.image


def test_every_class_of_the_format_is_in_some_run():
    text = "".join(path.read_text() for path in FOLDER.glob("*/run.json"))
    assert set(re.findall(r'"class": "(\w+)"', text)) == {kind.__name__ for kind in SAVED}
