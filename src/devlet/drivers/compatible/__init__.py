"""Drivers that stand in for generic-device-plugin, smarter-device-manager and simple-device-plugin.

Each reads that plugin's own config and offers the same resources, device IDs and device files, so devlet can replace
the plugin under running pods. No `type` selects these drivers. `formats.py` picks one from the shape of the config.
"""
