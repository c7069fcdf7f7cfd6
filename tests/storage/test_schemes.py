"""TLS, and the clients for gs:// and az://. MinIO answers their unsigned reads as it does S3's."""

import json

import pytest
from support import stored
from support.processes import python
from support.tls import tls_in_front

from shardeck import Corpus

READ = """
import json, sys, shardeck
options = {"endpoint": sys.argv[2], "retry_seconds": 0}
try:
    print(json.dumps(shardeck.Corpus(sys.argv[1], storage_options=options)[1000].tolist()))
except ConnectionError as error:
    print(error)
"""


def test_tls_reads_only_from_a_server_that_is_trusted(store, web_bucket, tmp_path):
    with tls_in_front(store.proxy.port, tmp_path / "authority.pem") as endpoint:
        # A process reads the authorities once.
        command = ("-c", READ, web_bucket.url("web"), endpoint)
        trusting = python(*command, SSL_CERT_FILE=str(tmp_path / "authority.pem"))
        assert json.loads(trusting) == stored.right_documents()[0]
        store.proxy.reset_counts()
        assert "certificate" in python(*command)
        assert store.proxy.counts().requests == 0


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_another_clouds_client(store, web_folder, public_web_bucket, scheme):
    options = {
        "gs": {"base_url": store.endpoint},
        "az": {"endpoint": store.endpoint, "account_name": "dummy", "account_key": "ZHVtbXk="},
    }[scheme] | {"skip_signature": True}
    corpus = Corpus(f"{scheme}://{public_web_bucket.name}/web.idx", storage_options=options)
    assert stored.taken(stored.loader(corpus), 3) == stored.right_batches(web_folder, 3)


@pytest.mark.parametrize("half", [{}, {"skip_signature": 0}, {"web_identity_token_file": "token"}])
def test_no_keys_and_no_metadata_service(store, web_bucket, monkeypatch, half):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", store.endpoint)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with pytest.raises(PermissionError, match="No keys were given"):
        Corpus(web_bucket.url("web"), storage_options={"endpoint": store.endpoint} | half)
    assert store.proxy.counts().requests == 0


def test_a_public_bucket_needs_no_keys(store, public_web_bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a wrong one")
    options = {"endpoint": store.endpoint, "skip_signature": True}
    corpus = Corpus(public_web_bucket.url(), storage_options=options)
    assert stored.documents(corpus) == stored.right_documents()


@pytest.mark.parametrize("url", ["s3://two words/a.bin", "s3://*/a.bin", "s3:///a.bin"])
def test_a_url_that_names_no_one_bucket(url):
    with pytest.raises(ValueError, match="name of one bucket"):
        Corpus(url)
