"""One module for each model format. A framework is imported only when a model needs it."""
