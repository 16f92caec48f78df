"""Turns a model into a program. The only home of private torch APIs. Internal."""
