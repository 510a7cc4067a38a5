"""Watches the interpreter: what the step reads, writes and calls."""
