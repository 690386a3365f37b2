"""TensorFlow Serving's REST API, which is also KServe v1."""
