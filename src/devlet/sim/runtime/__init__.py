"""The simulated container runtime, which behaves as containerd does.

`containers` works out what each container gets and keeps the pods' sandboxes, `cdi` reads CDI spec files, and `nri`
tells NRI plugins about sandboxes. No container process is ever started.
"""
