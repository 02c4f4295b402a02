# The warpfold program and the benchmarks.
