"""Compares rewritten operators and other kernels with eager's own, before they are trusted. Internal."""
