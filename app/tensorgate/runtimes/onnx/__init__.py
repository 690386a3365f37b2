"""ONNX graphs, on ONNX Runtime."""
