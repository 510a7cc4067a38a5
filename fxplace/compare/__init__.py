"""Runs a compiled step against eager: `check`, `benchmark` and the self-test."""
