"""What every part uses: pytrees, checks of input, limits, keys, compiling and the status codes."""
