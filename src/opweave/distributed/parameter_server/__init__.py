"""`ParameterServer`: its workers, its servers, and what they say to each other. Internal."""
