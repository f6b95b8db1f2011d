"""Time calls and check their results, for `bench`, `tune`, `doctor`, `compile` and `probe`.

The modules at this level are what those share, and each of them has a folder of its own.
"""
