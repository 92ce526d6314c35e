"""The server's child processes, and the messages that they exchange with the front process."""
