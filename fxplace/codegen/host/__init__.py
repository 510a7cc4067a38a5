"""The backend for CPUs, with all tuning that is particular to them."""
