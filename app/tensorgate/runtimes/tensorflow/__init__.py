"""TensorFlow SavedModels, and the config files of TF-Serving."""
