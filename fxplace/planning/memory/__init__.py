"""The model of memory: what state takes, what a schedule adds to it, and how much of a budget they may use."""
