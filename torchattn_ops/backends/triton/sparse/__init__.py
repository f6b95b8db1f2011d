"""Sol: select a list of key blocks for each query block, then attend to that list."""
