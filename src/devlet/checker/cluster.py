"""The simulator's parts, as they must be for a plugin that is a stranger and sees the real machine."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from devlet.checker.process import is_private
from devlet.testing.apiserver import ApiServer
from devlet.testing.machine import Machine
from devlet.testing.status import Refusal
from devlet.testing.web import HttpRequest, Response


class PluginView(Machine):
    """Finds a host path where the plugin does: on the pretend node for its private folders, or else on the machine."""

    def path(self, host_path: str) -> Path:
        pretend = self.root.resolve(host_path)
        if is_private(pretend) and (not pretend.startswith("/run/udev/")):
            return super().path(pretend)
        return Path(os.path.realpath(pretend))


class LenientApi(ApiServer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.invalid_slices: list[str] = []
        self.unserved: dict[str, None] = {}
        """The requests that only a real API server could have answered."""

    def _answer(self, request: HttpRequest) -> Response:
        # client-go sends no token over plain HTTP.
        request = replace(request, headers=request.headers | {"authorization": f"Bearer {self.token}"})
        try:
            code, body = super()._answer(request)
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
            code, body = 400, Refusal(400, "BadRequest", f"the object is malformed: {error!r}").status
        if isinstance(body, dict) and code >= 400:
            message, what = body.get("message", ""), f"{request.method} {request.path}"
            is_json = "json" in request.headers.get("content-type", "json")
            if code in (405, 415) or not is_json or "could not find the requested" in message:
                if request.path.count("/") > 3:  # asking which versions exist is no sign of trouble
                    self.unserved[what] = None
            elif "spec.nodeName: Invalid value: None" in message:
                self.unserved[f"{what} for a slice with no nodeName"] = None
            elif code in (400, 422) and "/resourceslices" in request.path and "dryRun" not in request.query:
                self.invalid_slices.append(message)
        return code, body
