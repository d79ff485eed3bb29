"""Accuracy and speed of link prediction and the jobs that use it, on the public data sets."""
