"""Python computes Python's numbers. Only whole-number arithmetic on tensor sizes is left to Dynamo's symbols.

While Dynamo traces, arithmetic on a number that changes is only written down, as terms. On each call the interpreter
works them out with the user's own operators and functions:

    in the guards     all that is known before the call, so a branch, a type or an error that differs means a new trace
    before the graph  the numbers that its operators take, which become its inputs
    after the graph   those that the function returns or stores, and all that depends on `.item()`
"""
