"""The derivative of the optimum, from the conditions that it meets and not from the steps that led to it."""
