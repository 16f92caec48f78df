"""`DataParallel`: every rank has the whole model."""
