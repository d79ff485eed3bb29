"""Matching entities by their names and values. Import these modules on demand, because SciPy is slow to import."""
