"""The cores this process may use, and where it keeps its cache. Internal."""
