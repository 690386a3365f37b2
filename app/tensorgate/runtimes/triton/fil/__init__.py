"""Triton's FIL backend, on the CPU, through the library that trained the forest."""
