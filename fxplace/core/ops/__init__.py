"""Ops of our own, for kernels that torch cannot trace."""
