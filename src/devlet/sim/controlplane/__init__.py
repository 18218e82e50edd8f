"""The simulated API server and scheduler."""
