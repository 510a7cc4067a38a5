"""Runs the step's Python on placeholders, and puts its torch calls on a tape."""
