"""Parses the command line, with one thin module per command. Internal."""
