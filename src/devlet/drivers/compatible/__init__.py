"""Drivers that give the same resources, IDs and device files as other plugins, from those plugins' own config."""
