"""The code behind scripts/bench; docs/performance.md gives the method."""
