"""`tensorgate score`: a model's outputs for each row of a file, with no server."""
