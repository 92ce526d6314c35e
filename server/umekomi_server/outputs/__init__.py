"""The kinds of output."""
