"""Sage: every query attends to every key that it may see."""
