"""What the passes share: their context, the verifier, split rules and estimates of work."""
