"""What format-2-attributes.db holds: a request whose `prepare` added attributes to the metadata file."""

from devlet.core.record import DraDetails
from devlet.model.allocation import Claim
from devlet.model.device import Version

DETAILS = DraDetails(
    claim=Claim("default", "vm", "uid-1"),
    request="gpu",
    has_metadata=True,
    added_attributes={"card": {"mdevUUID": "4b20d080", "heads": 2, "live": True, "firmware": Version("1.2.0")}},
)
