"""The same agent, which makes one payment after another, on each durable runtime.

Each module's `sides(folder)` is a context manager for a dict of the ways to run that agent, as
functions of a `Lap`. On leaving, it checks that its store recorded every call.
"""
