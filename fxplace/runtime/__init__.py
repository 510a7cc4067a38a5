"""Runs a plan in one process: workers, copies, commits and the state's homes."""
