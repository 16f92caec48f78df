"""The compiled function: its fallbacks, its graphs, their programs, and the record of its calls."""
