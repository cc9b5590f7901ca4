"""Plays the same session on a stock path and through hangup, and compares the two. See docs/testing.md.

`cases` describes a session and `generate` draws them from a seed. `stage` is the pod and the two routes
to it, `ends` and `frames` are the clients, and `play` runs a case. `world` upsets the node under both
routes. `judge` decides whether a difference counts, and `suite` keeps many cases going at once.
"""
