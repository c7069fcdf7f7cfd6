"""An OpenID provider on 127.0.0.1, through which MinIO's token service gives short-lived keys.

MinIO's keys last 15 minutes or more, but for those of a web identity: they end with its token.
As a program, this file is a `credential_process`.
"""

import json
import os
import re
import sys
import threading
import time
from base64 import urlsafe_b64encode
from contextlib import contextmanager
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

_CLIENT = "tests"


def _encoded(value):
    if isinstance(value, int):
        value = value.to_bytes((value.bit_length() + 7) // 8, "big")
    raw = value if isinstance(value, bytes) else json.dumps(value).encode()
    return urlsafe_b64encode(raw).rstrip(b"=").decode()


@contextmanager
def serving(answer):
    """Gives a server's URL. `answer` takes a request's handler, and gives a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body, *headers = answer(self)
            self.send_response(status)
            for name, value in (*headers, ("Content-Length", len(body))):
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_PUT = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


#: MinIO names a provider's role after its client.
ROLE = f"arn:minio:iam:::role/{_encoded(sha1(_CLIENT.encode()).digest())}"


class Provider:
    url = ""

    def __init__(self):
        from cryptography.hazmat.primitives.asymmetric import rsa

        self._key = rsa.generate_private_key(65537, 2048)

    @property
    def settings_of_minio(self):
        return {
            "MINIO_IDENTITY_OPENID_CONFIG_URL": f"{self.url}/configuration",
            "MINIO_IDENTITY_OPENID_CLIENT_ID": _CLIENT,
            "MINIO_IDENTITY_OPENID_ROLE_POLICY": "readwrite",
        }

    def token(self, seconds):
        from cryptography.hazmat.primitives import hashes
        from cryptography.hazmat.primitives.asymmetric import padding

        claims = {"iss": self.url, "sub": "a-run", "aud": _CLIENT}
        claims["exp"] = round(time.time() + seconds)
        signed = f"{_encoded({'alg': 'RS256', 'kid': 'only'})}.{_encoded(claims)}"
        signature = self._key.sign(signed.encode(), padding.PKCS1v15(), hashes.SHA256())
        return f"{signed}.{_encoded(signature)}"

    def answer(self, request):
        if request.path.startswith("/token/"):
            return 200, self.token(float(request.path.removeprefix("/token/"))).encode()
        public = self._key.public_key().public_numbers()
        key = {"kty": "RSA", "kid": "only", "n": _encoded(public.n), "e": _encoded(public.e)}
        both = {"issuer": self.url, "jwks_uri": f"{self.url}/keys", "keys": [key]}
        return 200, json.dumps(both).encode()

    @contextmanager
    def token_file(self, path, seconds):
        """It is written anew all the time, as Kubernetes does with a pod's."""

        def write():
            path.with_suffix(".new").write_text(self.token(seconds))
            os.replace(path.with_suffix(".new"), path)

        def keep_fresh():
            while not stop.wait(0.2):
                write()

        write()
        stop, thread = threading.Event(), threading.Thread(target=keep_fresh)
        thread.start()
        try:
            yield path
        finally:
            stop.set()
            thread.join()

    def credential_process(self, server, seconds, log):
        """Each answer of it is also a line of `log`."""
        return f"{sys.executable} -S {__file__} {self.url}/token/{seconds} {server} {log}"


@contextmanager
def running_provider():
    provider = Provider()
    with serving(provider.answer) as provider.url:
        yield provider


def keys_for(token, server):
    """From MinIO's token service, in the form of a `credential_process`."""
    form = {"Action": "AssumeRoleWithWebIdentity", "Version": "2011-06-15", "RoleArn": ROLE}
    with urlopen(server, urlencode(form | {"WebIdentityToken": token}).encode(), 20) as response:
        text = response.read().decode()
    names = ("AccessKeyId", "SecretAccessKey", "SessionToken", "Expiration")
    return {"Version": 1} | {name: re.search(f"<{name}>(.*?)<", text)[1] for name in names}


def logged_keys(log):
    return list(map(json.loads, Path(log).read_text().splitlines()))


if __name__ == "__main__":
    token_url, server, log = sys.argv[1:]
    with urlopen(token_url, timeout=20) as response:
        line = json.dumps(keys_for(response.read().decode(), server))
    with open(log, "a") as file:
        file.write(f"{line}\n")
    print(line)
