"""Notices what the user does to a model or its optimizer between two calls."""
