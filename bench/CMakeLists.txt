# The kiln program and the benchmarks.
