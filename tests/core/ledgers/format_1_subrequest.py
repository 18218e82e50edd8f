"""What format-1-subrequest.db holds: a request that had a prioritized list."""

from devlet.core.record import DraDetails
from devlet.model.allocation import Claim

DETAILS = DraDetails(claim=Claim("default", "job", "uid-1"), request="gpu", subrequest="small")
