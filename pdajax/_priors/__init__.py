"""The parts of `pdajax.empirical_bayes`: the families, the most likely prior, the smooth ones, and posteriors."""
