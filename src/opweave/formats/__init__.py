"""Reads and writes graphs, traces, tables and cluster files, one format per file. Internal."""
