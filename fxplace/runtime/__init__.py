"""Workers, copies, state and torch.distributed."""
