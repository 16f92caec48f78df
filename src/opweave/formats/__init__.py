"""Internal. One file format per file."""
