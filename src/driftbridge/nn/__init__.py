"""Networks. Each maps a batch and its times, from 0 to 1, to a batch."""

from driftbridge.nn.mlp import MLP

__all__ = ["MLP"]
