"""`xformers.version`. Like each module of a stand-in, it is given `__version__` on import."""
