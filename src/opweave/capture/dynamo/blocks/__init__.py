"""Traces a repeated block of a model twice, and copies its nodes and guards for each further one."""
