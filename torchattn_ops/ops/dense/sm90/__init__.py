"""The pipeline and the two main loops of Sage's Gluon kernel."""
