"""Adds a small run of each kind that this folder lacks: python tests/runs/make.py

The runs that are here were saved by a released version, and must never be made again.
"""

import json
import warnings
from pathlib import Path
from unittest.mock import patch

import anndata
import numpy as np
import pandas as pd
import torch

import driftbridge as db

FOLDER = Path(__file__).parent / "format1"


def findings(model):
    """Numbers that use every saved part, and no random draw."""
    schema, t = model.schema, 0.3 * model.times[0] + 0.7 * model.times[1]
    x = torch.arange(2.0 * len(schema.active)).sin().view(2, *schema.image or [-1]).double()
    bound = model.given((schema.labels.classes or [0.5])[0]) if schema.labels else model
    found = [
        bound.process.drift(x, t),
        bound.process.backward_drift(x, t),
        torch.tensor(schema.decode(x)),
    ]
    found += [model.bend(x, t)] if model.bend else []
    found += [model.grown.rate(x, t)] if model.grown else []
    found += (
        [*model.atlas.rows, *(c[-1] for c in model.atlas.codes.values())] if model.atlas else []
    )
    found += [each.slopes for each in getattr(model.process.pieces[0], "partners", ())]
    if schema.embedding:
        found.append(torch.tensor(schema.embedding.expression(x.numpy(), None).values))
    return [part.flatten()[:6].double().tolist() for part in found]


def kinds():
    random, day = np.random.default_rng(0), np.repeat([0, 1, 3], 40)
    x = random.normal(np.c_[day, day**2 / 4], 1)
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "type": np.where(x[:, 1] > 0, "up", "down")})
    obs = pd.DataFrame({"day": [f"Day {t}" for t in day], "type": table.type}).rename(str)
    cells = anndata.AnnData(random.poisson(np.exp(x @ random.normal(0, 0.3, (2, 12)) + 1)), obs)
    pictures, few = random.integers(255, size=(30, 16, 16), dtype=np.uint8), {"steps": 30}
    return {
        "flow": (table, few),
        "guided": (table, few | {"label": "type", "guided": (1, 3)}),
        "meanflow": (x, few | {"label": x[:, 0] / 2, "method": "meanflow"}),
        "unet": (pictures, {"steps": 5}),
        "transformer": (pictures, {"steps": 5, "network": "transformer"}),
        "gaussian": (x[:60], {"target": x[60:], "method": "gaussian"}),
        "grid": (x[:60, :1], {"target": x[60:, :1], "method": "grid", "sigma": 1}),
        "transport": (x[:60], few | {"target": x[60:], "sigma": 0}),
        "paired": (x[:60], few | {"target": x[60:], "paired": True}),
        "labelled": (x, few | {"time": day, "label": np.arange(120) % 2}),
        "cells": (
            cells,
            {
                "time": "day",
                "components": 2,
                "method": "mixture",
                "growth": True,
                "shape": "smooth",
                "pull": 0.5,
            },
        ),
    }


def narrowed(kind, width):
    class Narrow(type):
        def __call__(cls, size, heads, *_, **options):
            return kind(
                size, heads, width, **options | ({} if kind is db.nn.UNet else {"depth": 1})
            )

        def __instancecheck__(cls, value):
            return isinstance(value, kind)

    return patch(f"driftbridge.solvers.matching.{kind.__name__}", Narrow("Narrow", (), {}))


if __name__ == "__main__":
    warnings.simplefilter("ignore", db.DriftbridgeWarning)
    with (
        narrowed(db.nn.MLP, 16),
        narrowed(db.nn.UNet, 8),
        narrowed(db.nn.Transformer, 32),
        patch("driftbridge.courses.bends.PATHS", 50),
    ):
        for name, (data, options) in kinds().items():
            if not (FOLDER / name).exists():
                (model := db.fit(data, seed=0, **options)).save(FOLDER / name)
                (FOLDER / name / "expected.json").write_text(json.dumps(findings(model)))
