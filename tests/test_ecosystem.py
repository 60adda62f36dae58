"""Our objects where torch.distributions and scikit-learn expect theirs."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler
from torch import distributions

import driftbridge as db


def test_a_flow_is_a_distribution():
    means, weights = torch.tensor([[-2.0, 0], [2, 1]]), torch.tensor([0.3, 0.7])
    law = db.solvers.exact_flow(
        db.Mixture([db.Normal(mean, 0.25) for mean in means], weights)
    ).distribution()
    parts = distributions.Independent(distributions.Normal(means, 0.5), 1)
    peer = distributions.MixtureSameFamily(distributions.Categorical(weights), parts)
    x = law.sample((20, 50))
    assert (x.shape, law.sample().shape) == ((20, 50, 2), (2,))
    assert torch.allclose(x.mean((0, 1)), peer.mean, atol=0.15)
    ours, theirs = (
        distributions.TransformedDistribution(d, distributions.ExpTransform()) for d in (law, peer)
    )
    assert torch.allclose(ours.log_prob(x[:3].exp()), theirs.log_prob(x[:3].exp()), atol=0.01)


def test_draws_carry_gradients():
    shift = torch.ones(2, requires_grad=True)
    flow = db.Process(db.Formula(velocity=lambda x, t: 3 * shift + 0 * x), db.Normal.standard(2))
    flow.distribution().rsample((10,)).mean(0).sum().backward()
    assert torch.allclose(shift.grad, torch.tensor(3.0))


def batches():
    """The same two kinds, measured again with another gain and offset."""
    random, kind = np.random.default_rng(0), np.arange(1200) % 2
    x = random.normal(np.c_[4 * kind, 0 * kind], 1)
    return 2 * x[:600] + 9, x[600:], kind[:600]


def test_a_pipeline_removes_a_batch_effect():
    shifted, plain, kind = batches()
    steps = [("scale", StandardScaler()), ("bridge", db.BridgeTransformer(random_state=0))]
    pipeline = clone(Pipeline([*steps, ("model", LogisticRegression())]))
    pipeline.fit(
        np.r_[shifted[:400], plain],
        np.r_[kind[:400], kind],
        bridge__time=np.repeat([0, 1], [400, 600]),
    )
    assert pipeline.score(shifted[400:], kind[400:]) > 0.93
    assert LogisticRegression().fit(plain, kind).score(shifted, kind) < 0.6


def test_a_target_frames_and_the_way_back():
    shifted, plain = (pd.DataFrame(x, columns=["a", "b"]) for x in batches()[:2])
    bridge = db.BridgeTransformer(plain, draws=8, random_state=0).set_output(transform="pandas")
    moved = bridge.fit_transform(shifted)
    assert np.abs(moved - (shifted - 9) / 2).mean(axis=None) < 0.25
    assert moved.equals(bridge.transform(shifted))
    assert np.abs(bridge.inverse_transform(moved) - shifted).mean(axis=None) < 0.4
    with pytest.raises(db.InputError, match="either target="):
        db.BridgeTransformer().fit(shifted)
