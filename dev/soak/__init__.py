"""The soak: many pods use a few devices on a real node, while the agent and the programs of Kubernetes are killed.

It detects a device with two users through file locks, without relying on devlet's own records. See docs/testing.md.
"""
