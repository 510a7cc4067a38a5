"""The null GPU's own tests. Those with no `null_gpu` mark are what it assumes of CUDA, and run on a real GPU too."""
