"""What a step does besides computing: optimizers, generators and CUDA streams."""
