"""The attention of xformers 0.0.32, in that package's modules."""
