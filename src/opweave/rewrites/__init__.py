"""Functions from program to program that keep the results. Internal."""
