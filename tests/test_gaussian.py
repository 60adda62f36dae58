"""The oracle, against values that a grid solver and the moment equations confirmed."""

import pytest
import torch
from helpers import REFERENCES, SOURCE, TARGET, relative, tensor
from scipy.linalg import sqrtm

import driftbridge as db

GOLDEN = {  # C, the mean and covariance at t = 0.3, the drift at (0.5, −0.25), and KL
    "brownian": (
        [[0.4770830597, 0.1485197369], [0.04752631581, 0.5661949019]],
        [-0.1, 0.05],
        [[0.8787748851, 0.1701696711], [0.1701696711, 0.7522018588]],
        [2.748530943, -1.721115488],
        9.193321731,
    ),
    "ou": (
        [[0.4615345663, 0.146659637], [0.04693108384, 0.5495303485]],
        [-0.1143592971, 0.05717964853],
        [[0.801385498, 0.156246754], [0.156246754, 0.678503647]],
        [2.584125522, -1.647584377],
        11.99258357,
    ),
    "vp": (
        [[0.2042165242, 0.08654534111], [0.02769450916, 0.2561437289]],
        [-0.7023829014, 0.3511914507],
        [[0.9742723252, 0.2350884059], [0.2350884059, 0.6082820018]],
        [0.9789179143, -0.6641937512],
        4.145593983,
    ),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_golden_values(name):
    bridge = db.solvers.gaussian(SOURCE, TARGET, REFERENCES[name])
    middle, drift = bridge.field.marginal(0.3), bridge.drift([[0.5, -0.25]], 0.3)[0]
    found = bridge.field.cross, middle.mean, middle.cov, drift, bridge.report["kl"]
    for value, truth in zip(found, GOLDEN[name], strict=True):
        assert relative(value, tensor(truth)) < 1e-9


@pytest.mark.parametrize("reference", REFERENCES.values(), ids=REFERENCES)
def test_the_score_is_the_gradient_of_the_marginal_at_all_times(reference):
    bridge = db.solvers.gaussian(SOURCE, TARGET, reference, (1, 2))
    x, times = SOURCE.sample(3).requires_grad_(), [1, 1.4, 2]
    for row, t in enumerate(times):
        law = bridge.field.marginal(t)
        density = torch.distributions.MultivariateNormal(law.mean, law.cov).log_prob(x)
        assert relative(law.log_prob(x), density) < 1e-12
        gradient = torch.autograd.grad(density.sum(), x)[0]
        assert relative(bridge.score(x, t), gradient) < 1e-10
        assert relative(bridge.score(x, times)[row], gradient[row]) < 1e-10
        assert relative(bridge.drift(x, times)[row], bridge.drift(x, t)[row]) < 1e-10


@pytest.mark.parametrize("reference", REFERENCES.values(), ids=REFERENCES)
def test_the_control_spends_the_kl(reference):
    bridge = db.solvers.gaussian(SOURCE, TARGET, reference)
    spent = db.integrate(
        bridge.drift,
        SOURCE.sample(10_000),
        noise=reference.noise,
        running=lambda x, t: bridge.control(x, t).square().sum(1) / 2,
    ).integrals[-1]
    assert spent.mean() == pytest.approx(bridge.report["kl"], rel=0.02)


def test_without_noise_it_is_monges_map():
    root = tensor(sqrtm(SOURCE.cov.numpy()))
    slope = root.inverse() @ tensor(sqrtm((root @ TARGET.cov @ root).numpy())) @ root.inverse()
    bridge, x = db.solvers.gaussian(SOURCE, TARGET, db.Brownian(0), (3, 5)), SOURCE.sample(20)
    truth = TARGET.mean + (x - SOURCE.mean) @ slope
    assert relative(bridge.transport(x), truth) < 1e-12
    assert relative(bridge.transport(x, method="adaptive"), truth) < 1e-6
    assert relative(bridge.transport(truth, 5, 3), x) < 1e-12
    with pytest.raises(db.MissingQuantityError, match="use the drift"):
        bridge.control(x, 4)


@pytest.mark.parametrize(
    ("sigma", "correlation"), [(1, 0.6180339887), (0.01, 0.99995), (100, 1e-4), (1e6, 1e-12)]
)
def test_the_coupling_follows_the_noise(sigma, correlation):
    unit = db.Normal.standard(1)
    bridge = db.solvers.gaussian(unit, unit, db.Brownian(sigma))
    assert bridge.field.cross.item() == pytest.approx(correlation, rel=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: db.Normal([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: db.Normal([0, 0], [[1, 0.5], [0, 1]]), "symmetric"),
        (lambda: db.Normal([0, 0], [1, 1, 1]), r"shape \(2,\) or \(2, 2\)"),
        (lambda: db.Brownian(-1), "sigma must be at least 0"),
        (lambda: db.solvers.gaussian(SOURCE, db.Normal([0]), db.Brownian()), "one shape"),
        (lambda: db.solvers.gaussian(SOURCE, TARGET, 0.5), r"like db\.Brownian"),
        (lambda: db.solvers.gaussian(SOURCE, TARGET, db.Brownian(), (1, 0)), "start < stop"),
        (lambda: db.Pinned(db.VariancePreserving(), (-1, 1)), "β > 0"),
    ],
)
def test_bad_problems_are_refused(build, message):
    with pytest.raises(db.InputError, match=message):
        build()
