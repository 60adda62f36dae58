"""Stochastic optimal control: one module for each method, and the choice among them."""
