"""Benchmark cases for the layers. `speed.benchmark` describes what each module defines."""
