"""The one way to a problem's functions and data.

`prepare` checks a user's problem, and `objective_of` turns the result into an `Objective`, which computes with
particles as the rows of a matrix.
"""
