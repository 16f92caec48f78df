"""The kernels: generated loops, and the C++ that the executor's build compiles. They know nothing of plans."""
