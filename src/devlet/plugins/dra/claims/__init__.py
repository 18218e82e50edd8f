"""Prepares and unprepares ResourceClaims.

A kubelet call arrives in `service`. `preparer` reads the claim with `allocation`, has the core run the driver's hooks,
and answers with the IDs that `cdi_files` writes. `clashes` and `metadata` add to those files, and `status` writes to
the claim. `pods` and `garbage_collector` cover the changes that the kubelet makes no call about. `binding`
prepares a claim before the kubelet knows of it.
"""
