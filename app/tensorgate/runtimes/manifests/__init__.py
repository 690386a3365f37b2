"""Other servers' manifests, read only to tell whether the model file alone gives their answers."""
