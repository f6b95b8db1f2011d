"""One module for each backend; `dispatch.candidates.Candidate` says what a module provides."""
