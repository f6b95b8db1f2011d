"""Send a checked call to a backend, and send its repeats there without asking again."""

from .counts import call_counts, reset_call_counts
from .routing import BACKENDS, Route

__all__ = ["BACKENDS", "Route", "call_counts", "reset_call_counts"]
