"""The driver name of an entry that stands in for one resource of another plugin."""

from devlet.model.names import dns_label, driver_name_problem


def name_for_one_resource(resource: str, domain: str) -> str:
    """Return the driver name for an entry that has one resource.

    Several copies of another plugin often share a node and a domain. Only one agent on a node can serve a driver name,
    so the name includes the resource. It names a folder of stored state, so it must never change.
    """
    name = f"{resource}.{domain}"
    return dns_label(f"{domain}/{resource}") if driver_name_problem(name) else name
