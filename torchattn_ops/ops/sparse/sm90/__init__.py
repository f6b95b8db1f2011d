"""The schedule and the two main loops of the sparse ops' Gluon kernel."""
