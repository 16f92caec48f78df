"""Makes Dynamo keep eager's meaning while it traces for opweave, and changes nothing for its other users. Internal."""
