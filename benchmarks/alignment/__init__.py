"""Accuracy and speed of entity alignment, on the public data sets."""
