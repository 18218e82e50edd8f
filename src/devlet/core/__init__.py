"""Decides who holds which device, and when a driver's hooks run. It knows neither of the kubelet's protocols.

`inventory` has the devices that a driver found, and `ledger` has the allocations that hold them. `usage` reads the two
together. A request goes to `lifecycle`, which has `admission` grant its devices and `preparing` run its hooks.
"""
