"""Running on an NVIDIA GPU."""
