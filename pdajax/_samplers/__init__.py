"""The inner loop. A sampler knows a potential and a temperature, and nothing of losses or data."""
