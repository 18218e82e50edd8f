"""A simulated kubelet, container runtime, scheduler and API server, which the real agent talks to over real sockets.

This package is private. The public test kit in `devlet.testing`, `devlet check`, `devlet demo` and devlet's own tests
are built on it. `tests/node/test_fidelity.py` compares its behaviour with a real node's.
"""
