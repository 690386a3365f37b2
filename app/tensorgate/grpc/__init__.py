"""The gRPC transport. It is imported only when a gRPC port or socket is asked for."""
