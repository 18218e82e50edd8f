"""The `gpu` driver, which offers the GPUs of NVIDIA, AMD and Intel with the same attributes.

`maker.py` has the interface behind which each maker's code lies, and `makers.py` decides which of them to load.
"""
