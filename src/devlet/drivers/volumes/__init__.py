"""Attached disks, each a resource of its own."""

from devlet.drivers.volumes.driver import Volumes, VolumeSettings

__all__ = ["VolumeSettings", "Volumes"]
