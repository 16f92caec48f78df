"""Replaces element-wise operators, reductions, norms and losses by generated loops.

`stages` says what each operator computes, `chains` joins stages, and `assembly` makes a chain one instruction.
"""
