"""The `vfio` driver: PCI devices for virtual machines and user-space drivers. docs/vfio.md is its manual."""
