"""What the container runtime understands: CDI spec files (`cdi`) and the NRI protocol (`nri`, `frames`)."""
