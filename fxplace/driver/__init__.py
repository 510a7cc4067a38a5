"""Takes a step through capture, the passes and the search, and keeps its plans."""
