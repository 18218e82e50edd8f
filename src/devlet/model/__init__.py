"""The values and interfaces that drivers see, and Kubernetes' rules for them.

Every other package may import this one, so it imports none of them. Nothing here does I/O.
"""
