"""The gRPC transport. It is imported only when a gRPC port or socket is asked for."""

import os

# Before grpcio is imported. It would restart its threads in a process that a model forks, where
# they crash that process if the server was busy.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or each failed handshake would write a line.
