"""Networks. Each maps a batch, its times from 0 to 1 and perhaps a context to a batch."""

from driftbridge.nn.mlp import MLP
from driftbridge.nn.network import Network
from driftbridge.nn.transformer import Transformer
from driftbridge.nn.unet import UNet

__all__ = ["MLP", "Network", "Transformer", "UNet"]
