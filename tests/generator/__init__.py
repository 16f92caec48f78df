"""Writes random training programs, runs them in eager and through opweave, and compares all that a user can see.

    seed --rules/--> Program --source()--> Python --running--> observations --comparison--> Difference --shrinking

`python -m generator --help`, with `tests` on the path, explains a long run. It uses only opweave's public interface.
To add a rule, write a function with `@rule` in a file of `rules/`; `draft.py` says what a rule may use.
"""
