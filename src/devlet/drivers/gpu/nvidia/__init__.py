"""NVIDIA's GPUs, found through NVML. The `gpu` driver imports `maker.py` only on a node that has such a GPU."""
