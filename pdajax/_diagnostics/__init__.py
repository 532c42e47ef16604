"""Measuring a result: its objective, and its distance from the optimum."""
