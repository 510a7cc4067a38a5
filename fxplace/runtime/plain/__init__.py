"""Keeps a placed model usable in plain PyTorch, for evaluation and `generate`: values follow the weights."""
