"""`Ops` on a CPU."""
