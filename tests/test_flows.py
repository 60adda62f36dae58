"""Sampling, guidance and likelihood, on the exact flow to a Gaussian mixture."""

import math

import pytest
import torch
from helpers import MIXTURE, cross, relative, tensor

import driftbridge as db
from driftbridge.metrics import energy_distance, energy_floor

PATHS = {"line": db.Line(), "days": db.Line((2, 7)), "noising": db.Noising()}
FLOW, X = db.solvers.exact_flow(MIXTURE), tensor([[0.5, -0.25]])


def marginal(path, t):
    """The law of x_t, from its definition."""
    a, b, _ = path.coefficients(t)[0]
    parts = [
        db.Normal(b * c.mean, a * a * torch.eye(2).double() + b * b * c.cov)
        for c in MIXTURE.components
    ]
    return db.Mixture(parts, MIXTURE.weights)


def test_golden_values():
    golden = {
        "velocity": [0.7962619015, 1.302041375],
        "target": [1.057383331, 0.6614289625],
        "noise": [0.2611214296, -0.6406124125],
        "score": [-0.3730306136, 0.9151605893],
    }
    for name, truth in golden.items():
        assert relative(FLOW.field(X, 0.3, name)[0], truth) < 1e-9
    assert relative(FLOW.given(0).velocity(X, 0.3)[0], [-3.174473615, 0.4635213251]) < 1e-9
    assert relative(FLOW.given(0, 3).velocity(X, 0.3)[0], [-11.11594465, -1.213518775]) < 1e-9
    assert FLOW.log_prob(X, at=0.3, tol=1e-10).item() == pytest.approx(-1.696090194, rel=1e-8)
    assert FLOW.given(0).log_prob(X, at=0.3, tol=1e-10).item() == pytest.approx(
        -2.405290841, rel=1e-8
    )


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_the_continuity_equation(path):
    t = path.times[0] + 0.6305 * (path.times[1] - path.times[0])
    h = 1e-6
    x = MIXTURE.sample(20).requires_grad_()
    change = (marginal(path, t + h).log_prob(x).exp() - marginal(path, t - h).log_prob(x).exp()) / (
        2 * h
    )
    flux = marginal(path, t).log_prob(x).exp()[:, None] * db.solvers.exact_flow(
        MIXTURE, path
    ).velocity(x, t)
    outflow = sum(
        torch.autograd.grad(flux[:, k].sum(), x, retain_graph=True)[0][:, k] for k in (0, 1)
    )
    assert relative(change, -outflow) < 1e-6


@pytest.mark.parametrize(
    "noise", [0, 1, 30, lambda t: 2 * (1 - t / 7)], ids=["ode", "1", "30", "falling"]
)
@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_the_ode_and_every_sde_share_their_marginals(path, noise):
    flow = db.solvers.exact_flow(MIXTURE, path)
    times = torch.lerp(*tensor(path.times), tensor([0, 0.7, 1])).tolist()
    for t, x in zip(
        times[1:], flow.paths(torch.randn(2000, 2), times, noise=noise)[1:], strict=True
    ):
        truth = marginal(path, t).sample(2000)
        assert energy_distance(x, truth) < 4 * energy_floor(truth, 2000)
        assert relative(cross(x, x), cross(truth, truth)) < 0.13


def test_the_sde_is_the_one_that_was_asked_for():
    z, schedule = torch.randn(30_000, 2).double(), lambda t: 1.5 * (1 - t)
    plain = db.integrate(
        lambda x, t: FLOW.velocity(x, t) + schedule(t) / 2 * FLOW.score(x, t),
        z,
        noise=lambda t: schedule(t) ** 0.5,
        steps=40,
    ).states[-1]
    ours = FLOW.transport(z, noise=schedule, steps=100)
    assert (
        (cross(z, ours) - cross(z, plain)).norm()
        < 0.05
        < 0.3
        < (cross(z, FLOW.transport(z)) - cross(z, plain)).norm()
    )


@pytest.mark.parametrize("method", ["euler", "heun"])
@pytest.mark.parametrize("steps", [10, 100, 1000])
def test_constant_noise_is_stable_on_concentrated_data(steps, method):
    flow = db.solvers.exact_flow(db.Mixture([db.Normal([2.0], 1e-12)]))
    assert (flow.sample(200, noise=1, steps=steps, method=method) - 2).abs().max() < 1e-3 + (
        method == "heun"
    ) / steps


class Sharpened(torch.nn.Module):
    """The velocity to N(1, 0.25) for class 0, and to N(0, 1) for no class."""

    rows = ()

    def forward(self, x, t, context):
        self.rows += (len(x),)
        t, bound = t[:, None], (context == 0).double()[:, None]
        variance = 1 - 0.75 * bound
        return bound + (t * variance - 1 + t) * (x - t * bound) / ((1 - t) ** 2 + t**2 * variance)


def sharpened():
    noise = db.Normal([0.0])
    return db.Process(db.Predictor(Sharpened(), null=1, noise=noise), noise)


@pytest.mark.parametrize(
    ("options", "law"), [({}, (1.5, 0.015625)), ({"noise": 1, "steps": 300}, (1.2499, 0.09145))]
)
def test_guidance_gives_the_known_laws(options, law):
    x = sharpened().given(0, guidance=3).sample(20_000, **options)
    assert (x.mean(), x.var()) == pytest.approx(law, rel=0.04)


def test_guidance_is_one_batched_call_and_only_within_its_interval():
    flow = sharpened()
    guided = flow.given(0, guidance=3, interval=(0.2, 0.6))
    guided.sample(5, steps=4, method="euler")
    assert (flow.field.network.rows, guided.calls) == ((5, 10, 10, 5), 4)
    x, t = torch.randn(2, 1).double(), tensor([0.1, 0.4])
    expected = torch.cat([flow.given(0).velocity(x, t)[:1], flow.given(0, 3).velocity(x, t)[1:]])
    assert relative(guided.velocity(x, t), expected) < 1e-6


def test_a_context_for_each_row_survives_chunking():
    labels = torch.arange(30_000) // 7 % 2
    x = FLOW.given(labels).sample(30_000, steps=4)
    for label, part in enumerate(MIXTURE.components):
        assert (x[labels == label].mean(0) - part.mean).norm() < 0.03
    with pytest.raises(db.InputError, match="30,000 contexts for 5 rows"):
        FLOW.given(labels).sample(5)
    with pytest.raises(db.InputError, match="among the labels 0, 1"):
        FLOW.given(2)


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_the_flow_map_inverts_and_multistep_saves_calls(path):
    flow, z = db.solvers.exact_flow(MIXTURE, path), torch.randn(300, 2).double()
    x = flow.transport(z, tol=1e-8)
    assert relative(flow.transport(x, *path.times[::-1], tol=1e-8), z) < 1e-5
    errors = {}
    for method, steps in (("euler", 12), ("heun", 6), ("multistep", 12)):
        errors[method] = relative(flow.transport(z, method=method, steps=steps), x)
        assert flow.calls == 12
    assert errors["multistep"] < min(errors["euler"] / 3, errors["heun"])


@pytest.mark.parametrize("rows", [5, 400])
@pytest.mark.parametrize("path", [db.Line(), db.Line((2, 7))])
def test_the_likelihood_is_the_density(path, rows):
    flow, x = db.solvers.exact_flow(MIXTURE, path), MIXTURE.sample(rows)
    found = flow.likelihood(x)
    assert (found.log_prob - MIXTURE.log_prob(x)).abs().max() < 5e-3
    assert not found.stderr.any()
    drawn = flow.sample_with_likelihood(rows)
    assert (drawn.log_prob - MIXTURE.log_prob(drawn.x)).abs().max() < 5e-3


def test_the_likelihood_on_the_diffusion_path():
    x = MIXTURE.sample(20)  # its start is only nearly N(0, I)
    assert (
        db.solvers.exact_flow(MIXTURE, db.Noising()).log_prob(x) - MIXTURE.log_prob(x)
    ).abs().max() < 0.05


@pytest.mark.parametrize("rows", [40, 300])
def test_images_get_an_estimate_with_an_honest_error(rows):
    root = torch.randn(75, 75).double() / 9
    law = db.Normal(torch.zeros(3, 5, 5).double(), root @ root.T + 0.3 * torch.eye(75))
    flow, x = db.solvers.exact_flow(db.Mixture([law])), law.sample(rows)
    found = flow.likelihood(x, probes=16, method="rk4", steps=4)
    scores = (found.log_prob - law.log_prob(x)) / found.stderr
    assert scores.std() == pytest.approx(1.05, abs=0.3)
    assert flow.likelihood(x[:2], steps=2).stderr.all()
    exact = flow.likelihood(x[:2], probes=0, method="rk4", steps=4)
    assert relative(exact.bits_per_dimension, -law.log_prob(x[:2]) / 75 / math.log(2)) < 1e-3


def test_the_likelihood_has_the_right_gradients():
    line, x = torch.nn.Linear(1, 1, bias=False).double(), tensor([[1.0]]).requires_grad_()
    torch.nn.init.constant_(line.weight, 0.5)
    field = db.Formula(velocity=lambda x, t: line(x))
    field.line = line
    db.Process(field, db.Normal([0.0])).log_prob(x).sum().backward()
    assert (x.grad.item(), line.weight.grad.item()) == pytest.approx(
        (-1 / math.e, 1 / math.e - 1), rel=1e-3
    )


def test_fast_products_leave_the_likelihood_as_it_is():
    network = db.nn.MLP(3)
    torch.nn.init.normal_(network.last.weight, std=0.2)
    flow, x = db.Process(db.Predictor(network), db.Normal.standard(3)), torch.randn(1200, 3)
    plain = flow.log_prob(x, steps=2)
    with torch.inference_mode():
        assert (flow.log_prob(x.clone(), steps=2) - plain).abs().max() < 1e-4


def test_any_distribution_may_be_the_source():
    source = torch.distributions.Uniform(torch.zeros(1), torch.ones(1))
    flow = db.Process(db.Formula(velocity=lambda x, t: x), source)
    assert flow.sample(4000, seed=0).mean() == pytest.approx(math.e / 2, abs=0.04)
    assert flow.log_prob(tensor([1.0, 3.0])).tolist() == pytest.approx([-1, -math.inf], rel=1e-3)


def test_a_bridge_between_samples_has_no_likelihood():
    with pytest.raises(db.MissingQuantityError, match="source with a density"):
        db.solvers.cloud(X, X, db.Brownian(1)).log_prob(X)
