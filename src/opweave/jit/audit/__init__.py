"""Compares a captured function with the user's own, the first time that it runs."""
