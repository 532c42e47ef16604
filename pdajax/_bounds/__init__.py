"""Bounds on the distance to the global optimum."""
