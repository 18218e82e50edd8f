"""Part of the DRA plugin."""
