"""Tools for developing devlet: the real node and virtual machine, the soak, the benchmark and the generators."""
