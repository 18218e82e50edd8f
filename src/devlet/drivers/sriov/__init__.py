"""Stands in for the SR-IOV network device plugin and for the shared RDMA device plugin.

`formats.py` reads their configs. devlet's own format has the same two drivers as presets of `type: host`.
"""
