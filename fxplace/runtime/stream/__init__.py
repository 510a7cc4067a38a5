"""Runs the batches of a stream two at a time, on two versions of the weights."""
