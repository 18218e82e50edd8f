"""Pods on a claimed network, while the agent is killed and containerd restarts."""
