"""Runs a plan across processes, on torch.distributed."""
