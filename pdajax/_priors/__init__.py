"""The parts of `pdajax.empirical_bayes`: users' columns, the families, a fit on few or binned rows, and posteriors."""
