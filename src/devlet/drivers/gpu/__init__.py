"""The `gpu` driver, which offers the GPUs of NVIDIA, AMD and Intel with the same attributes.

`maker.py` has the interface behind which each maker's code lies. The rest of the driver knows no maker.
"""
