"""`devlet doctor`: what is wrong with a node (`node.py`), or why a pod has no working device (`pod.py`).

The doctor changes nothing, on the node or in the cluster. What it cannot see is reported as not checked.
"""
