"""The one-call interface: `fit`, `Model` and `load`."""
