"""Protocol Buffers' text and binary forms, without the library.

The library would need compiled schemas, and would pin a version against TensorFlow's and ONNX's.
Tests hold the text reader equal to it.
"""
