"""Running on a CPU."""
