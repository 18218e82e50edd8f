"""What an operator does from a workstation: see every node's devices, and cordon or drain one.

All of it goes through the API server, with the operator's own credentials. Nothing here runs on a node.
"""
