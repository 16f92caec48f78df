"""Plans a step on the streams of one GPU. Internal."""
