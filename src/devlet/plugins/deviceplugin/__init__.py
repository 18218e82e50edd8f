"""Serves a driver's devices through the Device Plugin API, so that a pod can ask for them in its resource limits.

The kubelet knows a device only as an ID in a list. devlet calls such an ID a slot, and lists one for each share of a
device. The API never says which pod a call is for, and has no call for the end of a pod. Much of this package makes up
for those two gaps.

- `plugin` runs one `endpoint` (a registered socket) for each resource, and `offers` works out the slots that it lists.
- `service` takes the kubelet's calls for a container. `allocator` carries them out, with `answers` and `start_checks`.
- `holders` finds out which pod has each allocation, and releases it when `pod_liveness` says that the pod has stopped.
- `adoption` records the pods that already have devices when the agent starts.
"""
