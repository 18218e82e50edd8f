"""The network soak: pods claim a network while the agent is killed and containerd restarts.

No container may start without its interface, and nothing of a pod may be left after it. See docs/testing.md.
"""
