"""The HTTP side of an inference call: its body, its handler and its response."""
