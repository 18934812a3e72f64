"""A real S3 server on loopback, with dummy keys, for the tests and the benchmark."""

import json
import os
import random
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

BUCKET, KEY, SECRET = "midrun", "dummy-key", "dummy-secret"
PROGRAM = shutil.which(
    "weed", path=f"{Path(__file__).parent.parent}/.venv/seaweedfs/bin{os.pathsep}{os.environ['PATH']}"
)


def environment(port):
    """Leads every AWS client to this port, and to no real account or metadata address."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
        "NO_PROXY": "127.0.0.1",
    }


_GIVEN = set()  # a server asks for several before it binds any


def free_port():
    """One that is free with the port 10,000 above it, both below those that the kernel hands out."""
    while True:
        port = random.SystemRandom().randrange(12_000, 22_000)
        try:
            for each in (port, port + 10_000):
                socket.create_server(("127.0.0.1", each)).close()
        except OSError:
            continue
        if port not in _GIVEN:
            _GIVEN.add(port)
            return port


class Server:
    def __init__(self, parent=None):
        self.folder = Path(tempfile.mkdtemp(dir=parent))
        self.port, *self._others = (free_port() for _ in range(4))
        self.environment = environment(self.port)
        actions = ["Admin", "Read", "Write", "List"]
        identity = {"name": "dummy", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": actions}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def start(self):
        master, volume, filer = self._others
        options = f"""
            -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -master.port={master}
            -master.volumeSizeLimitMB=1024 -volume.port={volume} -volume.max=64 -filer.port={filer}
            -filer.localSocket=f.sock -s3 -s3.port={self.port} -s3.port.iceberg=0 -s3.localSocket=s3.sock
            -s3.config=s3.json
        """
        with open(self.folder / "log", "w") as log:
            self._process = subprocess.Popen(
                [PROGRAM, "server", *options.split()], cwd=self.folder, stderr=log, stdout=log
            )
        deadline, client = time.monotonic() + 90, self.client()
        while True:
            try:
                if not client.list_buckets()["Buckets"]:
                    client.create_bucket(Bucket=BUCKET)
                client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(10_000))
                return
            except Exception as error:
                if time.monotonic() > deadline or self._process.poll() is not None:
                    self.kill()
                    raise RuntimeError((self.folder / "log").read_text()[-3000:]) from error
                time.sleep(0.2)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def client(self):
        import boto3
        from botocore.config import Config

        session = boto3.Session(KEY, SECRET, region_name="us-east-1")
        config = Config(retries={"total_max_attempts": 1}, proxies={})
        return session.client("s3", endpoint_url=self.environment["AWS_ENDPOINT_URL"], config=config)
