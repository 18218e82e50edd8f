"""`devlet check`: plays kubelet and API server to a plugin, and judges what it does. Nothing here is public."""
