"""What every stage shares: the IR, the script of a call, and the one door to private torch."""
