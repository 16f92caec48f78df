"""The Program, which capture makes, rewrites change and runners run."""
