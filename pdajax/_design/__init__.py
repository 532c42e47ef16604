"""The parts of `pdajax.design`: a region, a run's information, a criterion, and whole runs."""
