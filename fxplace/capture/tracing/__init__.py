"""Replays a tape on fake tensors, which gives the ATen graph and the conditions under which it holds."""
