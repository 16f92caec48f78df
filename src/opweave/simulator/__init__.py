"""Predicts a plan's timeline. Internal."""
