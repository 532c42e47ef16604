"""Augmented dual averaging: the outer rule in `solver`, with its `warm_up` and its `preconditioning`."""

from pdajax._solvers.augmented.solver import AugmentedPDA

__all__ = ["AugmentedPDA"]
