"""From a training step to one joint graph and its guards."""
