"""Turns a task into a callable."""
