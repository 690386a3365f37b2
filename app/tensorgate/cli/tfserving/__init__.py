"""`tensorgate tfserving`: TF-Serving's flags and files, translated into our settings."""
