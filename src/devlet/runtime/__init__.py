"""The container runtime: the CDI files that it reads, and its NRI protocol."""
