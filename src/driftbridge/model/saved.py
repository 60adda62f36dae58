"""What a saved run may hold, and putting its networks back on a device."""

import torch

from driftbridge.courses.bends import Bend
from driftbridge.courses.growth import Growth
from driftbridge.data.atlas import Atlas
from driftbridge.data.clock import Clock
from driftbridge.data.embedding import Embedding
from driftbridge.data.labels import Labels
from driftbridge.data.schema import Schema
from driftbridge.fields import Piecewise
from driftbridge.interpolants import Line, Pinned
from driftbridge.marginals import Labelled, Normal, Points
from driftbridge.nn import MLP, Transformer, UNet
from driftbridge.numerics.devices import for_states
from driftbridge.numerics.grids import Grid
from driftbridge.potentials.gaussian import GaussianField
from driftbridge.potentials.grid import GridField, Spread
from driftbridge.potentials.mixture import MixtureField, MixturePotential
from driftbridge.preconditioning import Preconditioned
from driftbridge.process import Process
from driftbridge.references import Brownian
from driftbridge.solvers.partners import Partner, Partnered

SAVED = (
    Process, Piecewise, Pinned, Line, Brownian, Normal, Points, Labelled, Schema, Clock, Labels,
    Preconditioned, MLP, UNet, Transformer, Partnered, Partner,
    GaussianField, MixtureField, MixturePotential, GridField, Spread, Grid,
    Bend, Growth, Atlas, Embedding,
)  # fmt: skip
"""The classes of a saved run. Their names and their constructors' arguments are its format."""


def placed(process: Process, device: torch.device) -> Process:
    """The process, with its networks moved to `device`."""
    for module in process.field.modules():
        if isinstance(module, Preconditioned):
            module.to(for_states(device)).network.to(device)
    return process
