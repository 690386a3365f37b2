"""The server's settings and a model's `model.toml`."""
