"""Predicts the training of a language model from its config, on GPUs. Internal."""
