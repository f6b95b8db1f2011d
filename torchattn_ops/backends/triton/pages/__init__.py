"""The kernel that writes FP8 pages."""
