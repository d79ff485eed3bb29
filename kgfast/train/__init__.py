"""The training loop that all models use, with checkpoints, mini-batches and multi-process training."""
