"""Autograd as the step's Python sees it: gradients, hooks and custom functions."""
