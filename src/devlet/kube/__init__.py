"""The client for the Kubernetes API server.

`Access` opens the client on first use. `resource`, `attachments` and `objects` build on it, for DRA's objects,
VolumeAttachments and the drivers' own requests. Objects are plain dicts throughout.
"""
