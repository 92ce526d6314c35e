"""`Ops` on a GPU."""
