"""The simulated control plane: an API server that the agent reaches over HTTP, and a scheduler that tests call.

It covers only what a node agent touches: ResourceSlices, ResourceClaims, Events, the Node and a few read-only kinds.
"""
