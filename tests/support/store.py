"""A real S3 server on 127.0.0.1, behind a proxy. The benchmarks use it too.

bucket = store.bucket(folder)
corpus = Corpus(bucket.url("web"), storage_options=store.storage_options)
store.proxy.set(delay=0.03, unavailable=0.01)
"""

import json
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import count
from pathlib import Path

from . import loopback
from .identity import running_provider
from .processes import ROOT, free_port, kill
from .proxy import running_proxy

SERVER = ROOT / "build/minio/bin/minio"
MISSING = f"there is no S3 server at {SERVER}: `make build/minio` installs it with micromamba"


def s3_client(endpoint, connections=16, ca_bundle=None):
    import boto3
    from botocore.config import Config

    return boto3.client(
        "s3",
        endpoint_url=endpoint,
        aws_access_key_id=loopback.ACCESS_KEY_ID,
        aws_secret_access_key=loopback.SECRET_ACCESS_KEY,
        verify=ca_bundle,
        region_name=loopback.REGION,
        config=Config(max_pool_connections=connections, s3={"addressing_style": "path"}),
    )


class Bucket:
    """Its changes go straight to the server, so the proxy neither counts nor spoils them."""

    def __init__(self, client, name, endpoint):
        self._client, self.name, self._endpoint = client, name, endpoint
        client.create_bucket(Bucket=name)

    def url(self, key=""):
        return f"s3://{self.name}/{key}"

    def http_url(self, key=""):
        """Readable after `make_public`."""
        return f"{self._endpoint}/{self.name}/{key}"

    def put(self, key, content):
        self._client.put_object(Bucket=self.name, Key=key, Body=content)

    def delete(self, key):
        self._client.delete_object(Bucket=self.name, Key=key)

    def upload(self, folder, under=""):
        """Every file below `folder`. Its key is `under` and then its relative path."""

        def send(file):
            self.put(under + file.relative_to(folder).as_posix(), file.read_bytes())

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(send, filter(Path.is_file, Path(folder).rglob("*"))))

    def make_public(self):
        statement = {
            "Effect": "Allow",
            "Principal": {"AWS": ["*"]},
            "Action": ["s3:GetObject", "s3:ListBucket"],
            "Resource": [f"arn:aws:s3:::{self.name}", f"arn:aws:s3:::{self.name}/*"],
        }
        policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
        self._client.put_bucket_policy(Bucket=self.name, Policy=policy)


class Store:
    """`endpoint`, `storage_options` and `environment` all lead through `proxy`."""

    def __init__(self, server, proxy, provider):
        self.server, self.proxy, self.provider = server, proxy, provider
        self.server_endpoint = server_endpoint = f"http://127.0.0.1:{server.port}"
        self.endpoint = f"http://127.0.0.1:{proxy.port}"
        self._client, self._numbers = s3_client(server_endpoint), count()

    @property
    def storage_options(self):
        return {
            "endpoint": self.endpoint,
            "access_key_id": loopback.ACCESS_KEY_ID,
            "secret_access_key": loopback.SECRET_ACCESS_KEY,
            "region": loopback.REGION,
        }

    @property
    def environment(self):
        return loopback.aws_environment(self.endpoint)

    def bucket(self, folder=None):
        """A fresh one, with a copy of `folder`."""
        bucket = Bucket(self._client, f"bucket{next(self._numbers)}", self.endpoint)
        if folder is not None:
            bucket.upload(folder)
        return bucket


@contextmanager
def running_store():
    loopback.confine()
    if not SERVER.exists():
        raise FileNotFoundError(MISSING)
    with (
        tempfile.TemporaryDirectory() as folder,
        running_provider() as provider,
        closing(Server(Path(folder), provider)) as server,
        running_proxy(server.port) as proxy,
    ):
        server.start()
        yield Store(server, proxy, provider)


class Server:
    def __init__(self, folder, provider):
        self.port, self._folder, self._provider = int(free_port()), folder, provider
        self._process = None

    def start(self):
        folder = self._folder
        command = [SERVER, "server", "--quiet", "--address", f"127.0.0.1:{self.port}"]
        command += ["--certs-dir", folder / "certs", folder / "data"]
        settings = self._provider.settings_of_minio | {
            "HOME": str(folder),
            "PATH": os.environ["PATH"],
            "MINIO_ROOT_USER": loopback.ACCESS_KEY_ID,
            "MINIO_ROOT_PASSWORD": loopback.SECRET_ACCESS_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        with open(folder / "log", "w") as log:
            self._process = subprocess.Popen(command, env=settings, stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while not _is_ready(self.port):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the S3 server did not start:\n{(folder / 'log').read_text()}")
            time.sleep(0.05)

    def close(self):
        if self._process:
            kill(self._process)


def _is_ready(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/minio/health/cluster")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()
