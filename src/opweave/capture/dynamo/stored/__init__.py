"""Keeps traced frames in the cache, so that a later run or another instance of a model needs no tracing."""
