"""Python models: subclasses of `tensorgate.Model`."""
