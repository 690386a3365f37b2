"""The implementation of `triton_python_backend_utils`."""
