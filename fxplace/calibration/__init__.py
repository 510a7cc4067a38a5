"""Measures this machine's devices and links for the cost model."""
