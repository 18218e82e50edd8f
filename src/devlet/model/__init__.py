"""The values and interfaces that drivers see. Nothing here does I/O."""
