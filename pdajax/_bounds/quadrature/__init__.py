"""The parts of `pdajax.quadrature`: a grid, an objective's values on it, and the densities that these define."""
