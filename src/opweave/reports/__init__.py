"""What a step did, for the terminal and the browser. Internal."""

import importlib
import random

# Importing rich draws from Python's generator, which the user may already have seeded.
_state = random.getstate()
importlib.import_module("rich.style")
random.setstate(_state)
