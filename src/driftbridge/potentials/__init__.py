"""Bridges that are known through their potentials, with nothing left to learn."""
