"""The parts of `benchmark.py`. Each has a `main(quick)`."""
