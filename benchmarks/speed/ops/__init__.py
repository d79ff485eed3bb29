"""Benchmark cases for the ops. `speed.benchmark` describes what each module defines."""
