"""One torch call: its form, the settings around it, and what it returns."""
