"""Keeps every client of a cloud store on this machine.

A client that finds no credentials asks its cloud's metadata address, and one that finds a
developer's would use them.
"""

import os
import socket
from functools import cache

ACCESS_KEY_ID = "DUMMYACCESSKEY4TESTS"
SECRET_ACCESS_KEY = "dummy-secret-key-for-the-tests"
REGION = "us-east-1"


@cache
def _held_port():
    """It never listens, so connections are refused, and nobody else can take it."""
    held = socket.socket()
    held.bind(("127.0.0.1", 0))
    return held


def closed_url():
    return f"http://127.0.0.1:{_held_port().getsockname()[1]}"


def aws_environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET_ACCESS_KEY,
        "AWS_REGION": REGION,
    }


def confine():
    """Replaces the clouds' settings, for this process and all that it starts."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        del os.environ[name]
    nowhere = closed_url()
    address = nowhere.removeprefix("http://")
    unproxied = os.getenv("no_proxy") or os.getenv("NO_PROXY") or "localhost"
    os.environ |= aws_environment(nowhere) | {
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_EC2_METADATA_SERVICE_ENDPOINT": nowhere,
        "AWS_METADATA_ENDPOINT": nowhere,
        "GCE_METADATA_HOST": address,
        "GCE_METADATA_ROOT": address,
        "GCE_METADATA_IP": address,
        "IDENTITY_ENDPOINT": nowhere,
    }
    if "127.0.0.1" not in unproxied:
        os.environ |= dict.fromkeys(("no_proxy", "NO_PROXY"), f"{unproxied},127.0.0.1")
