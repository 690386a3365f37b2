"""Protocol Buffers, without the library."""
