"""Attaches prepared claims to pod sandboxes, for drivers that have an `attach` hook.

DRA has no call about a pod's sandbox, so `nri_connection` hears of sandboxes from the container runtime.
`waiting_pods` finds those that cannot wait for that connection. `attacher` runs the hooks. `start_order` refuses a pod
whose containers could start before the attach.
"""
