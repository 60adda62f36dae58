"""The one-call interface: `fit`, `Model`, `load` and `validate`."""
