"""DeepSeek's lightning indexer, which chooses the rows that `sparse_dsv4` attends to."""
