"""DeepSeek-V4's sparse attention, and the FP8 pages of its caches."""
