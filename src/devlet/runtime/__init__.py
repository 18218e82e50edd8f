"""What the container runtime reads."""
