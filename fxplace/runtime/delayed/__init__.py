"""The delayed update of `step.stream`: runs two batches at a time, on two versions of the weights."""
