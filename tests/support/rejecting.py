"""Checks for tests of rejected batches. They are here because pytest rewrites the assertions in test files."""

import torch


def must_be_finite(x):
    assert torch.isfinite(x).all(), "bad batch"


def must_be_below(indices, limit):
    assert (indices < limit).all(), "unknown label"
