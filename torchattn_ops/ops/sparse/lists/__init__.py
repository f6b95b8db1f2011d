"""The kernels that list, for each block of queries, the key blocks that it attends to exactly."""
