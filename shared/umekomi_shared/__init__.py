"""What the client and the server agree on: messages, options, errors and addresses."""

__version__ = "0.1.0"
