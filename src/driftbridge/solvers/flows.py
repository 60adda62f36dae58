"""Flows from noise: flow matching, two ways to need fewer steps, and an exact flow."""

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor, nn

from driftbridge import checks
from driftbridge.couplings import Coupling, Rows, as_contexts
from driftbridge.errors import InputError
from driftbridge.interpolants import Interpolant, Line
from driftbridge.losses import meanflow_loss
from driftbridge.marginals import Mixture, Normal, Points, as_cloud, as_marginal
from driftbridge.nn import Network
from driftbridge.numerics.devices import as_device, for_states
from driftbridge.numerics.linalg import centred
from driftbridge.numerics.random import Seed, as_generator, subsample
from driftbridge.numerics.tensors import as_context, is_image
from driftbridge.potentials.flow import MixtureFlow
from driftbridge.preconditioning import Preconditioned, column_scales
from driftbridge.predictors import Predictor
from driftbridge.process import Process
from driftbridge.regression import Recipe
from driftbridge.solvers.matching import (
    DROP,
    GUIDED_DROP,
    batch_size,
    budget,
    finished,
    match,
    optimise,
    prepare,
)
from driftbridge.streams import Lazy, Stream, is_loader

MINIBATCH = 256


def flow(
    data: Any,
    source: Any = None,
    *,
    context: Any = None,
    pairing: str = "independent",
    network: nn.Module | str | None = None,
    null: Any = None,
    guided: Sequence[float] | None = None,
    steps: int | None = None,
    seed: Seed = None,
    **recipe: Any,
) -> Process:
    """Flow matching: a velocity that carries noise at time 0 to the data at time 1.

    Args:
        data: `(n, *event)`, weighted `Points`, a memory-mapped array or other lazy `Rows`, or a
            DataLoader whose batches are rows or (rows, contexts).
        source: Any distribution. By default a Gaussian with the data's mean and scale.
        context: A class from 0, or a vector, for each row. Bind one with `given`.
        pairing: "independent", or "optimal" within minibatches and classes, for straighter paths.
        network: "mlp", "unet", "transformer" or your own, which is given standardised states. By
            default a U-Net for `(channels, height, width)` of 16 pixels or more, else the MLP.
        null: For a network of your own, the context that it reads as "none". Guidance needs one.
        guided: A range of guidance scales to learn, such as (1, 4), for guidance in one pass.
        steps: Of training. By default they grow with the data.
        seed: Fixes the result.
        recipe: As for `matching_loss`. With a null, `drop` is 0.1, or 0.3 if `guided`.
    """
    field, coupling, report, _ = _teach(
        data, source, context, pairing, network, null, guided, False, steps, seed, recipe
    )
    return Process(
        finished(field, network), coupling.source, {"solver": "flow", "training": report}
    )


def meanflow(
    data: Any,
    source: Any = None,
    *,
    context: Any = None,
    network: nn.Module | str | None = None,
    null: Any = None,
    guided: Sequence[float] | None = None,
    steps: int | None = None,
    seed: Seed = None,
    **recipe: Any,
) -> Process:
    """MeanFlow: a flow that also predicts whole jumps, so that `sample(n, steps=1)` works.

    The flow is learned first, and then teaches the jumps; `steps` sets both phases. The arguments
    are those of `flow`. A network of your own must take `jump=`.
    """
    field, coupling, report, generator = _teach(
        data, source, context, "independent", network, null, guided, True, steps, seed, recipe
    )
    # The teacher already knows the unconditional field, so guidance needs no more dropout here.
    teacher, drop = copy.deepcopy(field), recipe.get("drop", DROP) if field.dropped else 0
    field.trust.fill_(1)  # the teacher's targets have no noise to memorise
    size = batch_size(field, coupling)

    def loss() -> Tensor:
        coupling.refresh(size)
        return meanflow_loss(
            field, coupling.draw(size, generator), teacher=teacher, drop=drop, seed=generator
        )

    steps = steps or budget(len(coupling)) * (1 if is_image(coupling.target.shape[1:]) else 2)
    jumps = optimise(field, coupling, loss, steps, generator)
    return Process(
        finished(field, network),
        coupling.source,
        {"solver": "meanflow", "training": report, "jumps": jumps},
    )


def reflow(
    process: Process,
    n: int | None = None,
    *,
    context: Any = None,
    steps: int | None = None,
    seed: Seed = None,
) -> Process:
    """Straighten a learned flow by training a copy on the ends of its own paths (Liu et al. 2023).

    The result needs far fewer steps. Its pairs are not independent, so it has no score.

    Args:
        n: Paths to draw. By default 50,000, or fewer for large states or few steps.
        context: For a conditional flow, contexts to draw from, such as those it was trained on.
    """
    old, generator = process.field, as_generator(seed)
    if not isinstance(old, Predictor) or process.reference.sigma or old.guided or old.jumps:
        raise InputError(
            "reflow needs a learned flow without noise, learned guidance or jumps, before given()."
        )
    if bool(old.conditional) != (context is not None):
        raise InputError("Pass context= exactly if the flow is conditional.")
    useful = math.inf if steps is None else max(32 * checks.count(steps, "steps"), 1000)
    room = int(min(50_000, 2**22 // math.prod(old.event or (1,)), useful))
    n = room if n is None else checks.count(n, "n")
    x0 = process.sample(n, process.times[0], seed=generator)
    generator, bound = as_generator(generator, x0.device), process
    if context is not None:
        context = as_contexts(context, len(context)).to(x0.device)
        context = context[torch.randint(len(context), (n,), generator=generator, device=x0.device)]
        bound = process.given(context)
    coupling = Coupling.of_rows(x0, bound.transport(x0), generator, context)
    field = copy.deepcopy(old).requires_grad_(True)
    if isinstance(field, Preconditioned):
        field.trust.fill_(1)
    recipe = Recipe(drop=DROP if old.dropped else 0)
    report = match(
        field, coupling, recipe, min(budget(n), 2000) if steps is None else steps, generator
    )
    field.requires_grad_(any(weight.requires_grad for weight in old.parameters()))
    return Process(field, process.source, process.report | {"solver": "reflow", "reflow": report})


def exact_flow(mixture: Mixture, interpolant: Interpolant | None = None) -> Process:
    """The flow from N(0, I) to a Gaussian mixture that perfect flow matching would learn.

    It has the interface of a learned one, `given(label, guidance)` included.
    """
    if not isinstance(mixture, Mixture):
        raise InputError("mixture must be a db.Mixture.")
    field = MixtureFlow(mixture, interpolant or Line())
    return Process(field, field.noise, {"solver": "exact_flow"})


def _teach(
    data: Any,
    source: Any,
    context: Any,
    pairing: str,
    network: nn.Module | str | None,
    null: Any,
    guided: Sequence[float] | None,
    jumps: bool,
    steps: int | None,
    seed: Seed,
    recipe: dict[str, Any],
) -> tuple[Preconditioned, Coupling, dict[str, Any], Generator]:
    """Flow matching, and all that a second phase needs."""
    if is_loader(data):
        if context is not None:
            raise InputError("A loader brings its own contexts, in batches of (rows, contexts).")
        data = Stream(data)
        context = data.context
    if isinstance(data, np.memmap | Stream):
        own = (
            next(network.parameters()).device if isinstance(network, nn.Module) else as_device(None)
        )
        data = Lazy(data, for_states(own))
    target = (
        data
        if isinstance(data, Rows) and not hasattr(data, "__array__")
        else as_cloud(data, "data")
    )
    rows = target.x if isinstance(target, Points) else target
    generator = as_generator(seed, getattr(rows, "device", "cpu"))
    source = _default_source(rows, generator) if source is None else as_marginal(source)
    context = None if context is None else as_contexts(context, rows.shape[0]).to(generator.device)
    if context is not None and not context.isfinite().all():
        raise InputError(
            f"context is not finite in row {int((~context.isfinite()).nonzero()[0, 0])}."
        )
    coupling = Coupling.of_rows(source, target, generator, context)
    coupling = replace(coupling, refill=getattr(rows, "refill", None))
    if checks.choice(pairing, "pairing", ("independent", "optimal")) == "optimal":
        coupling = replace(coupling, minibatch=MINIBATCH)
    ours = isinstance(network, Network) or not isinstance(network, nn.Module)
    if ours and null is not None:
        raise InputError("null is for a network of your own. Ours bring theirs.")
    defaults: dict[str, Any] = {}
    if (ours or null is not None) and context is not None:
        defaults["drop"] = DROP if guided is None else GUIDED_DROP
    if is_image(rows.shape[1:]):
        defaults["density"] = "early"
        if steps is None:  # batches of images are small, and a MeanFlow has a second phase to come
            steps = budget(rows.shape[0]) * (3 if jumps else 5)
    field = prepare(coupling, Line(), ["velocity"], network, generator, guided=guided, jumps=jumps)
    field.null = field.null if null is None else as_context(null, "null")
    report = match(field, coupling, Recipe(**defaults | recipe), steps, generator)
    return field, coupling, report, generator


def _default_source(rows: Rows, generator: Generator) -> Normal:
    event, index = rows.shape[1:], torch.arange(rows.shape[0], device=generator.device)
    x = rows[subsample(index, max(256, 2**23 // math.prod(event)), generator)]
    mean = x.mean(0, dtype=torch.float64).to(x.dtype)
    if is_image(event):  # all pixels are alike to a convolution
        mean = mean.mean((1, 2), keepdim=True).expand(*event).contiguous()
        return Normal(mean, float((x - mean).square().mean()) or 1.0)
    return Normal(mean, column_scales(centred(x).square().mean(0)).square().view(mean.shape))
