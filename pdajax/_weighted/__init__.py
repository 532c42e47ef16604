"""Minimising the energy over particles with masses, at no temperature.

`ConicDescent` and `certify_energy` both repeat `improve`: search for the minima of `V`, move mass to them, and
descend on positions and masses together.
"""
