"""Sage's Gluon kernel."""
