"""The process: listeners, signals, workers, and the order of start-up and shutdown."""
