"""Internal. What a step did, for the terminal and the browser."""
