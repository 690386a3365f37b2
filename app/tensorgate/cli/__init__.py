"""The `tensorgate` command."""
