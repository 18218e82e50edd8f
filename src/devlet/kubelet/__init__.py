"""What devlet knows of the kubelet: its gRPC protocols, its sockets, and the files that it leaves on the node.

`methods`, `client`, `server` and `sockets` carry the calls. They serve both ends of each connection, as the simulator
and the checker play the kubelet's part. `checkpoints`, `cgroups` and `pods` tell which pod has which devices, and
whether it still runs. Nothing here knows of drivers or of the agent's own records.
"""
