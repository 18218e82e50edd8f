"""The Dynamic Resource Allocation front."""
