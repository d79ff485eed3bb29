"""Saved runs: their files, checksums, delta saves and migrations. docs/saved-runs.md describes the format."""
