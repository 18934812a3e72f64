"""Microsoft's emulator of Azure Blob Storage, on loopback, with a dummy account."""

import base64
import email.utils
import hmac
import http.client
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from bench.seaweed import free_port

PROGRAM = Path(__file__).parent.parent / ".venv/azurite/node_modules/.bin/azurite-blob"
ACCOUNT, KEY, CONTAINER = "dummy", base64.b64encode(b"dummy-key").decode(), "midrun"


@contextmanager
def running():
    """Yields the account's endpoint."""
    port = free_port()
    options = f"--blobHost 127.0.0.1 --blobPort {port} --disableTelemetry --skipApiVersionCheck --silent"
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [PROGRAM, *options.split(), "--location", folder],
            env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
            stdout=subprocess.DEVNULL,
        ) as process,
    ):
        try:
            deadline = time.monotonic() + 90
            while not _create_container(port):
                assert time.monotonic() < deadline and process.poll() is None, "Azurite did not start"
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/{ACCOUNT}"
        finally:
            process.kill()


def _create_container(port):
    headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    signed = [f"{name}:{value}" for name, value in headers.items()]
    text = "\n".join(["PUT", *[""] * 11, *signed, f"/{ACCOUNT}/{ACCOUNT}/{CONTAINER}", "restype:container"])
    signature = base64.b64encode(hmac.digest(base64.b64decode(KEY), text.encode(), "sha256")).decode()
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
        connection.request("PUT", f"/{ACCOUNT}/{CONTAINER}?restype=container", headers=headers)
        status = connection.getresponse().status
    except ConnectionError:
        return False
    finally:
        connection.close()
    assert status == 201, status
    return True
