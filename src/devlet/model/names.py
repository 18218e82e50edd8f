"""Kubernetes' rules for the names of drivers, resources and attributes, and ways to make any text fit them.

Device IDs and messages may hold any text that a driver or a device supplies, and Kubernetes accepts much less. Each
function named `..._problem` returns None for a valid name, and otherwise says what a valid one looks like.
"""

import hashlib
import re
from collections.abc import Iterable

LABEL_LIMIT = 63
# The kubelet validates an extended resource's domain as "requests.<domain>", which must fit in 253 characters.
DOMAIN_LIMIT = 244

_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_DNS_LABEL = re.compile(_LABEL)
_DNS_SUBDOMAIN = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_RESOURCE = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9._]{0,61}[A-Za-z0-9])?")
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,31}")


def is_dns_label(text: str) -> bool:
    return len(text) <= LABEL_LIMIT and _DNS_LABEL.fullmatch(text) is not None


def is_dns_subdomain(text: str, limit: int = 253) -> bool:
    return len(text) <= limit and _DNS_SUBDOMAIN.fullmatch(text) is not None


def digest(text: str, length: int = 10) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]


def dns_label(text: str) -> str:
    """Return `text` if it is a DNS label, and otherwise a readable slug with a hash.

    Allocated claims store these names, so the result for a given text must never change.
    """
    if is_dns_label(text):
        return text
    suffix = digest(text)
    slug = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[: LABEL_LIMIT - len(suffix) - 1].rstrip("-")
    return f"{slug}-{suffix}" if slug else suffix


def printable(text: str) -> str:
    """Escape the line breaks in `text`, and anything else that a terminal would act on."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def driver_name_problem(name: str) -> str | None:
    if is_dns_subdomain(name, LABEL_LIMIT):
        return None
    return f"use at most {LABEL_LIMIT} lower-case letters, digits, '-' and '.', such as 'gpu.example.com'"


def domain_problem(domain: str) -> str | None:
    if not is_dns_subdomain(domain, DOMAIN_LIMIT):
        return f"use at most {DOMAIN_LIMIT} lower-case letters, digits, '-' and '.', such as 'example.com'"
    if domain.endswith("kubernetes.io") or domain.startswith("requests."):
        return "Kubernetes reserves 'kubernetes.io' and 'requests.'; use a domain of your own"
    return None


def resource_problem(resource: str) -> str | None:
    if _RESOURCE.fullmatch(resource):
        return None
    return "use 1 to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"


def attribute_name_problem(name: str) -> str | None:
    """The names of capacities follow the same rule."""
    domain, slash, identifier = name.rpartition("/")
    if _IDENTIFIER.fullmatch(identifier) and (not slash or is_dns_subdomain(domain, LABEL_LIMIT)):
        return None
    return "use at most 32 letters, digits and '_', not starting with a digit, after an optional 'domain/'"


def short_list(names: Iterable[str], limit: int = 8) -> str:
    """The first `limit` distinct names in order, and a count of the rest, for a message about a large cluster."""
    unique = sorted(set(names))
    return ", ".join(unique[:limit]) + (f" and {len(unique) - limit} more" if len(unique) > limit else "")
