"""Encoded images as the values of a numeric input, for any runtime."""
