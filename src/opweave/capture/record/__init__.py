"""Turns a traced graph into a Program, by running it under a recorder."""
