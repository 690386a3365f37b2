"""The copies of a model that run its calls: on a thread, on the event loop or in a process."""
