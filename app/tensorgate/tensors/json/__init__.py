"""Tensors to and from JSON."""
