"""Runs plans. Internal."""
