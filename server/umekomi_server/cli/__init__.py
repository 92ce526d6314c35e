"""The `umekomi-server` command."""
