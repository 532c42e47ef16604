"""Particle Dual Averaging: the published rule in `solver`, and what is added to it in the other modules."""

from pdajax._solvers.pda.solver import PDA, gibbs_factor

__all__ = ["PDA", "gibbs_factor"]
