"""Where particles live. Each domain answers what `domain.Domain` asks, and a `Space` joins a particle's leaves."""
