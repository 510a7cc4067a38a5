"""Replays tasks as CUDA graphs."""
