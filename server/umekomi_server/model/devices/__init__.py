"""The kinds of device that a model can run on."""
