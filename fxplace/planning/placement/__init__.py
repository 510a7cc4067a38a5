"""Proposes which layer runs where, and ranks the proposals by a quick estimate."""
