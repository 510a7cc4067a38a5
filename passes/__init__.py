"""Graph-to-graph passes, one a file. `fxplace.pipeline` lists them in order."""
