"""Protocol Buffers' text form, in which Triton and TF-Serving write their config files.

The protobuf library would need compiled schemas, and pin a version against TensorFlow's.
Tests hold this reader equal to it.
"""
