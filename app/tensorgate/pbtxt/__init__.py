"""Protocol Buffers' text form, in which Triton and TF-Serving keep their config files.

The protobuf library would need compiled schemas, and would pin a version against TensorFlow's and
ONNX's. Tests hold this reader equal to it.
"""
