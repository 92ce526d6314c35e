"""The front process, which stands between the clients and the workers. Begin with front.py."""
