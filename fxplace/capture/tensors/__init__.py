"""Watches torch: fake inputs, and the modes that see every function and op."""
