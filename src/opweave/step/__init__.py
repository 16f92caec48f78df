"""The front ends that users call, the cache of their programs, and the ledger of their calls. Internal."""
