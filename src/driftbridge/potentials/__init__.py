"""Fields in closed form, with nothing left to learn."""
