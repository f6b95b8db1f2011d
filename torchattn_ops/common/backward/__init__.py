"""The backward that the dense and the sparse ops share. docs/training.md has its mathematics."""
