"""Which versions are loaded, and the order in which that changes."""
