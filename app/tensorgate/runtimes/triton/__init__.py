"""Triton's model repositories: `config.pbtxt`, the Python backend's API, ONNX and ensembles."""
