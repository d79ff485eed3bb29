"""Speed and memory of the ops, the layers and a training step, compared with baselines."""
