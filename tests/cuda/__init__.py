"""`make test-cuda` runs these on the null GPU, and `make test-gpu` on real ones."""
