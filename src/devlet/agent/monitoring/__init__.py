"""How the agent reports on itself: logs, probes and Prometheus metrics.

Nothing here changes an allocation. This file imports nothing, so the agent loads only the parts that its flags use.
"""
