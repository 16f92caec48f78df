"""The C++ kernels. They know nothing of plans; the executor's build compiles them."""
