"""`opweave.enable()`: finds the work in an unchanged script. `switch.py` and `imports.py` need no torch."""
