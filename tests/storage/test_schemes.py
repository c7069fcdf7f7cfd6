"""TLS, and the clients for gs:// and az://. MinIO answers their unsigned reads as it does S3's."""

import json
import os

import pytest
import trustme
from support import corpora, stored
from support.identity import serving
from support.processes import python

from shardeck import Corpus

READ = """
import json, sys, shardeck
for endpoint in sys.argv[2:]:
    options = {"endpoint": endpoint, "retry_seconds": 0}
    try:
        print(json.dumps(shardeck.Corpus(sys.argv[1], storage_options=options)[1000].tolist()))
    except ConnectionError as error:
        print(error)
"""


def test_tls_reads_only_from_a_server_that_is_trusted(store, web_bucket, tmp_path):
    right = json.dumps(stored.right_documents()[0])
    (tmp_path / "none").mkdir()
    endpoint = store.proxy.add_tls(tmp_path / "authority.pem")
    # A process reads the system's authorities once.
    command = ("-c", READ, web_bucket.url("web"), endpoint)
    assert python(*command, SSL_CERT_FILE=str(tmp_path / "authority.pem")).strip() == right
    none = {"SSL_CERT_FILE": os.devnull, "SSL_CERT_DIR": str(tmp_path / "none")}
    refused, plain = python(*command, store.endpoint, **none).splitlines()
    assert ("certificate" in refused, plain) == (True, right)


@pytest.mark.parametrize("way", ["option", "variable", "profile"])
def test_a_ca_bundle_takes_the_place_of_the_systems(store, web_bucket, tmp_path, monkeypatch, way):
    def read(bundle):
        (config := tmp_path / f"{bundle.name}.config").write_text(f"[default]\nca_bundle={bundle}")
        variables = {"variable": {"AWS_CA_BUNDLE": bundle}, "profile": {"AWS_CONFIG_FILE": config}}
        monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)
        for name, value in ({"AWS_ENDPOINT_URL": endpoint} | variables.get(way, {})).items():
            monkeypatch.setenv(name, str(value))
        options = {"retry_seconds": 0} | ({"ca_bundle": bundle} if way == "option" else {})
        return stored.documents(Corpus(web_bucket.url("web"), storage_options=options))

    trustme.CA().cert_pem.write_to_path(tmp_path / "another.pem")
    endpoint = store.proxy.add_tls(tmp_path / "authority.pem")
    assert read(tmp_path / "authority.pem") == stored.right_documents()
    with pytest.raises(ConnectionError, match="certificate"):
        read(tmp_path / "another.pem")
    with pytest.raises(ValueError, match=r"CA bundle .*gone\.pem cannot be read"):
        read(tmp_path / "gone.pem")


def test_virtual_hosted_addressing_reads_the_urls_own_bucket(store, web_bucket):
    other = store.bucket()
    for suffix in ("bin", "idx"):  # where a key would be taken for a bucket and a key
        other.put(f"web.{suffix}", b"not this")
    virtual = {"virtual_hosted_style_request": True}
    for endpoint in (store.endpoint, f"{store.endpoint}/{web_bucket.name}"):
        corpus = stored.opened(store, web_bucket.url("web"), endpoint=endpoint, **virtual)
        assert stored.documents(corpus) == stored.right_documents()
    with pytest.raises(FileNotFoundError):
        stored.opened(store, web_bucket.url(f"{other.name}/web"), **virtual)
    with pytest.raises(ValueError, match=f"would not reach s3://{web_bucket.name}"):
        stored.opened(store, web_bucket.url("web"), endpoint=other.http_url(), **virtual)


def test_the_bucket_goes_before_a_virtual_hosted_endpoints_name(store):
    def answer(request):
        asked.append(request.path)
        return 404, b""

    asked, options = [], {"endpoint": "http://store.test", "virtual_hosted_style_request": True}
    with serving(answer) as proxy, pytest.raises(FileNotFoundError):
        stored.opened(store, "s3://web/a.bin", proxy_url=proxy, **options)
    assert asked[0] == "http://web.store.test/a.bin"


def test_a_files_own_metadata_need_not_be_ascii(tmp_path):
    def answer(request):
        whole = ("Content-Range", f"bytes 0-{len(content) - 1}/{len(content)}")
        return (
            (206, content, whole, ("Content-Disposition", "é"))
            if ".npy" in request.path[-4:]
            else (404, b"")
        )

    content = corpora.npy(tmp_path / "a", [[1, 2, 3]]).read_bytes()
    with serving(answer) as server:
        assert Corpus(f"{server}/a.npy").num_tokens == 3


@pytest.mark.parametrize(
    ("options", "signed"), [({}, "SharedKey dummy:"), ({"sas_token": "sig=a"}, "sig=a")]
)
def test_azures_own_variables(monkeypatch, options, signed):
    def answer(request):
        asked.append(request.headers.get("Authorization", request.path))
        return 404, b""

    asked = []
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "dummy")
    monkeypatch.setenv("AZURE_STORAGE_KEY", "ZHVtbXk=")
    with serving(answer) as endpoint, pytest.raises(FileNotFoundError):
        Corpus("az://web/a.bin", storage_options={"endpoint": endpoint} | options)
    assert signed in asked[0]


def test_credentials_that_are_not_read_are_answered_with_those_that_are(
    store, public_web_bucket, tmp_path, monkeypatch
):
    (tmp_path / "google.json").write_text('{"type": "external_account"}')
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "google.json"))
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName=dummy;AccountKey=ZHVtbXk=")
    url, options = f"gs://{public_web_bucket.name}/", {"base_url": store.endpoint}
    with pytest.raises(ValueError, match=r"external_account\. Use a service account's key"):
        Corpus(url, storage_options=options)
    unsigned = Corpus(url, storage_options=options | {"skip_signature": True})
    assert stored.documents(unsigned) == stored.right_documents()
    with pytest.raises(ValueError, match="set account_name or AZURE_STORAGE_ACCOUNT"):
        Corpus("az://web/a.bin", storage_options={"endpoint": store.endpoint})


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_another_clouds_client(store, web_folder, public_web_bucket, scheme):
    options = {
        "gs": {"base_url": store.endpoint},
        "az": {"endpoint": store.endpoint, "account_name": "dummy", "account_key": "ZHVtbXk="},
    }[scheme] | {"skip_signature": True}
    corpus = Corpus(f"{scheme}://{public_web_bucket.name}/web.idx", storage_options=options)
    assert stored.taken(stored.loader(corpus), 3) == stored.right_batches(web_folder, 3)


def test_a_public_bucket_needs_no_keys(store, public_web_bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a wrong one")
    options = {"endpoint": store.endpoint, "skip_signature": True}
    corpus = Corpus(public_web_bucket.url(), storage_options=options)
    assert stored.documents(corpus) == stored.right_documents()


@pytest.mark.parametrize("url", ["s3://two words/a.bin", "s3://*/a.bin", "s3:///a.bin"])
def test_a_url_that_names_no_one_bucket(url):
    with pytest.raises(ValueError, match="name of one bucket"):
        Corpus(url)
