"""`devlet check`: runs a plugin against a simulated kubelet and API server, and tests it against a list of rules.

`session` applies the `rules` to a `node`, and `verdicts` reports the results. No name in this package is public.
"""
