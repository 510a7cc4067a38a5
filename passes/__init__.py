"""Graph-to-graph passes, one a file. `fxplace.driver.pass_list` lists them in order."""
