"""Sol and block_sparse: make a list of key blocks for each query block, then attend to it."""
