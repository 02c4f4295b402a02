"""Warpfold's benchmarks. `tools/dev bench` runs them; docs/benchmarks.md gives the method."""
