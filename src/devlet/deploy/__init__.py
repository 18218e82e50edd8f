"""Turns a config into the Kubernetes objects that run it, for `devlet manifests`.

This package is the only implementation of deployment. The Helm chart installs the objects that it makes, and adds only
pod settings such as the image. Nothing here contacts a cluster or names a driver, and the same input gives the same
output. Start with `objects.py`, which lists everything that an installation consists of.
"""
