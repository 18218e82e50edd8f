"""The Device Plugin API front."""
