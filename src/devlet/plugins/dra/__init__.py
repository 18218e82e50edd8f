"""Serves a driver's devices through Dynamic Resource Allocation (DRA).

`plugin` starts and stops the other parts:

- `registration` opens the plugin's sockets and registers them with the kubelet.
- `slices` publishes the devices as ResourceSlices, from which the scheduler allocates.
- `claims` prepares and unprepares ResourceClaims when the kubelet asks.
- `sandboxes` attaches prepared claims to pod sandboxes, for drivers that have an `attach` hook.
- `health` streams the health of claimed devices to the kubelet.

`devices` holds the names and attributes that all of these give to a device.
"""
