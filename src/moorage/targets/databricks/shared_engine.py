"""One engine for all the processes that load a package. Whichever gets the lock starts it."""

import json
import os
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import httpx

from moorage.artifact.package import MANIFEST
from moorage.catalog.problems.running import NOT_READY
from moorage.core.findings import Finding, MoorageError
from moorage.worker.children import explain_exit
from moorage.worker.rendezvous import require_private, socket_folder, start_if_vacant

_ATTEMPTS = 3
_POLL_SECONDS = 0.1


class SharedEngine:
    """It keeps no connection and no thread, so any thread may use it, also after a fork."""

    def __init__(self, package: Path) -> None:
        self._package = package.resolve()
        identity = os.fsencode(f"{self._package} {sys.prefix}") + (package / MANIFEST).read_bytes()
        self._folder = socket_folder(identity)
        self._socket = self._folder / "front.sock"

    def wait_until_ready(self) -> None:
        """Raises the engine's finding if it was started from here and failed."""
        with tempfile.TemporaryFile() as stdout:
            started = None
            while not self._is_ready():
                started = started or self._start_if_vacant(stdout)
                if started and (status := started.poll()) is not None:
                    stdout.seek(0)
                    output = stdout.read()
                    raise MoorageError(
                        Finding(**json.loads(output)) if output else explain_exit(status)
                    )
                time.sleep(_POLL_SECONDS)

    @contextmanager
    def post(self, content: bytes) -> Iterator[httpx.Response]:
        """Retry if the engine dies before it answers. Leaving the context cancels the request."""
        try:
            with self._client() as client:
                yield self._send(client, content)
        except httpx.TransportError as error:
            raise NOT_READY.error(state="restarting, since its process ended") from error

    def _send(self, client: httpx.Client, content: bytes) -> httpx.Response:
        headers = {"Content-Type": "application/json"}
        request = client.build_request("POST", "/invocations", content=content, headers=headers)
        for _ in range(_ATTEMPTS - 1):
            with suppress(httpx.TransportError):
                response = client.send(request, stream=True)
                error = json.loads(response.read()) if response.status_code == 503 else {}
                if error.get("problem") != NOT_READY.code:
                    return response
            self.wait_until_ready()
        return client.send(request, stream=True)

    def _client(self) -> httpx.Client:
        require_private(self._folder)
        # There is no TLS here, and loading the certificates would take longer than a request.
        transport = httpx.HTTPTransport(uds=str(self._socket), verify=False)
        return httpx.Client(
            base_url="http://engine", transport=transport, timeout=None, trust_env=False
        )

    def _is_ready(self) -> bool:
        with suppress(httpx.TransportError), self._client() as client:
            return client.get("/ping").is_success
        return False

    def _start_if_vacant(self, stdout: IO[bytes]) -> "subprocess.Popen[bytes] | None":
        host = "moorage.targets.databricks.host", self._package, self._socket, os.getpid()
        if process := start_if_vacant(self._folder, host, stdout, {}):
            # A notebook that drops the model gets its memory back.
            weakref.finalize(self, process.terminate)
        return process
