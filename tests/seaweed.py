"""A real S3 gateway, SeaweedFS's, on the loopback interface."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from pyarrow import fs

from tests.support import require

KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "opensesame", "AWS_REGION": "us-east-1"}


def program():
    return shutil.which("weed", path=os.environ.get("RANKTRACE_TEST_SEAWEEDFS"))


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Gateway:
    """Its bucket is `traces`. It can be stopped and started again with what it held."""

    def __init__(self, folder):
        self.folder = Path(folder)
        names = [f"{part}.port{grpc}" for part in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.environment = KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}"}

    def start(self):
        options = {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "volume.minFreeSpace": "100MiB",
            "s3": "true",
            "s3.port.iceberg": 0,
            "s3.localSocket": self.folder / "s3.sock",
            "filer.localSocket": self.folder / "filer.sock",
            **self.ports,
        }
        command = [program(), "server", *(f"-{name}={value}" for name, value in options.items())]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=os.environ | KEYS, stdout=log, stderr=log)
        client = fs.S3FileSystem(
            access_key=KEYS["AWS_ACCESS_KEY_ID"],
            secret_key=KEYS["AWS_SECRET_ACCESS_KEY"],
            region=KEYS["AWS_REGION"],
            endpoint_override=self.environment["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
            retry_strategy=fs.AwsStandardS3RetryStrategy(1),
        )
        deadline = time.monotonic() + 120
        while True:
            try:
                client.create_dir("traces")
                with client.open_output_stream("traces/ready") as file:
                    return file.write(b"yes")
            except OSError:
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise AssertionError((self.folder / "log").read_text()[-3000:]) from None
                time.sleep(0.2)

    def stop(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def running():
    with tempfile.TemporaryDirectory() as folder:
        started = Gateway(folder)
        try:
            started.start()
            yield started
        finally:
            started.stop()


@pytest.fixture(scope="session")
def gateway():
    require(program(), "needs SeaweedFS: put `weed` on PATH, or its folder in RANKTRACE_TEST_SEAWEEDFS")
    with running() as started:
        yield started


@pytest.fixture
def bucket(gateway, monkeypatch):
    """An unused prefix. The environment leads to the gateway, for this process and those that it starts."""
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    for name, value in gateway.environment.items():
        monkeypatch.setenv(name, value)
    return f"s3://traces/it's {secrets.token_hex(4)}"
