"""Reading the files that users have, and writing results. The command line, `train` and `corpus` share it."""
