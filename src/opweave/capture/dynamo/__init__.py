"""Turns the user's Python into a guarded graph, through Dynamo."""
