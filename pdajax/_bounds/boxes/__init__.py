"""Bounds that hold for certain, by branch and bound on the potential of a dual."""
