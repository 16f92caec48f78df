"""Predicts a cluster's throughput from one worker's profile, and ranks the ways to use it. Internal."""
