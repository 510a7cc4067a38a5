"""Prices and chooses placements and schedules."""
