"""The three loops (integrate, train, sinkhorn) and the arithmetic beneath them."""
