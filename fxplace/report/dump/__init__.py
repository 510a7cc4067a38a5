"""The files that `plan.dump` writes."""
