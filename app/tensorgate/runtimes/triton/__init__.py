"""Triton's model repositories: `config.pbtxt`, its backends, and ensembles."""
