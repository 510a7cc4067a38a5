"""Runs test functions on real processes that talk over loopback."""
