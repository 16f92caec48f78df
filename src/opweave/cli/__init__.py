"""Internal. One thin module per command."""
