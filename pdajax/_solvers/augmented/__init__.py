"""Augmented dual averaging: the outer rule in `solver`, and its two preconditioners in the other modules."""

from pdajax._solvers.augmented.solver import AugmentedPDA

__all__ = ["AugmentedPDA"]
