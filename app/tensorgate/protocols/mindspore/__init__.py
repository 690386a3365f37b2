"""The gRPC protocol of the server that came with MindSpore up to its release 1.0."""
