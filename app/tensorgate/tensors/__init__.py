"""Datatypes, specs and the tensor codec that both dialects share. No I/O."""
