"""Small problems whose optimum is known without a solver, for measuring how often the status is right."""
