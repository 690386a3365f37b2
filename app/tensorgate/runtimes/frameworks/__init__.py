"""What the runtimes for ONNX, PyTorch, TensorFlow and the tabular libraries share."""
