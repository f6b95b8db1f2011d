"""The sparse Gluon kernel."""
