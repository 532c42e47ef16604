"""Files: checkpoints, their migrations, and writes that are whole or not at all."""
