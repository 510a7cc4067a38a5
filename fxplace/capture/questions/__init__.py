"""Gives Python the values that it asks for before the tape has run."""
