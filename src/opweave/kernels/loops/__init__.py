"""Turns the loops of `ir/loops.py` into machine code, through LLVM: `passes`, `source`, and then `machine_code`."""
