"""Code that several groups of benchmarks use."""
