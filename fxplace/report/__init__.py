"""Describes a plan, and runs nothing."""
