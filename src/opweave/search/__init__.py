"""Profiles real steps, plans, and races the plans. Internal."""
