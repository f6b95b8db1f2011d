"""Time calls and check their results, for `bench`, `tune`, `doctor`, `compile` and `probe`.

Each of those has a folder of its own, and the modules at this level are what they share.
"""
