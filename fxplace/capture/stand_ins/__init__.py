"""Stand-ins for the step's numbers, text and optimizers, and the builtins that must know about them."""
