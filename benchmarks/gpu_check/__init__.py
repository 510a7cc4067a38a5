"""One command that checks fxplace on a GPU, and writes one JSON report."""
