"""Publishes a driver's devices as ResourceSlices.

`publisher` runs the loop. `inputs` gathers what the slices depend on, `offers` turns that into device entries, `plan`
packs the entries into slices, and `published` writes those to the API server. `offers` and `plan` do no I/O.
"""
