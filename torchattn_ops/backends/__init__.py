"""One module for each backend; `routing.Backend` says what a module provides."""
