"""Minimisers that know nothing of the problem."""
