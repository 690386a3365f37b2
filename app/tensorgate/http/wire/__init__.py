"""HTTP/1.1 on a socket, for the `tensorgate` command. `create_app` does not use it."""
