"""What other libraries do that is no plain torch call."""
