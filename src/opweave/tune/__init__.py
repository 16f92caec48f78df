"""Finds the best thread and allocator settings for a script that cannot be changed. Internal."""
