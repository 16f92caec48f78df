"""PyTorch profiler traces, read as the graph of one step.

In processing order: `events` decodes, `streams` joins device work to its launches, `steps` finds the steps,
`host` flattens each thread, `waits` finds what the threads waited for, `step_graph` makes operators and edges,
`gradients` adds sizes, `overhang` folds work that ran into the next step, and `reader` writes the records.
"""
