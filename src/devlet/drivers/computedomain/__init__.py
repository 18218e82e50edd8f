"""The `compute-domain` driver: a private network fabric that forms around one job, on whichever nodes it lands on.

A user creates a ComputeDomain object, and each pod of the job claims a "channel" device. Three programs cooperate:

- The agent (`driver.py`) labels its node when it prepares a channel, and delays the pod until the domain is ready.
- The controller (`controller.py`) creates a DaemonSet that selects that label, and writes the domain's status.
- A daemon (`daemon.py`) on each labelled node registers there, and connects to the daemons of the other nodes.
"""

from devlet.drivers.computedomain.driver import ComputeDomains

__all__ = ["ComputeDomains"]
