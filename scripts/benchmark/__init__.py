"""The code behind scripts/bench; docs/benchmarks.md gives the method."""
