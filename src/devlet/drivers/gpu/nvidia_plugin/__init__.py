"""Reads the config of NVIDIA's device plugin, whose format is api/config/v1 in NVIDIA/k8s-device-plugin.

`search.py` finds the configs in a file, and `entries.py` turns them into entries of the `gpu` driver with a preset.
"""
