"""What is missing or forbidden gets an error with its name and the cause, and no retries."""

import pytest
from support import stored
from support.stored import opened

from shardeck import Corpus

# Some requests find out what a path means. Retries would take many more.
FEW_REQUESTS = 8


@pytest.mark.parametrize("path", ["web", "web.idx", "folder/", "*.idx", "all.corpus"])
def test_a_missing_bucket(store, path):
    with pytest.raises(FileNotFoundError, match="bucket does not exist") as caught:
        opened(store, f"s3://no-such-bucket/{path}")
    assert "s3://no-such-bucket" in str(caught.value)
    assert store.proxy.counts().requests <= FEW_REQUESTS


@pytest.mark.parametrize("path", ["books", "books.npy", "books/", "books*.idx", "books.corpus"])
def test_a_missing_key(store, web_bucket, path):
    with pytest.raises(FileNotFoundError, match=r"missing|no such|no file|has no") as caught:
        opened(store, web_bucket.url(path))
    assert web_bucket.url("books") in str(caught.value)
    assert store.proxy.counts().requests <= FEW_REQUESTS


def test_a_missing_file_over_http(public_web_bucket):
    with pytest.raises(FileNotFoundError, match=r"missing|no such") as caught:
        Corpus(public_web_bucket.http_url("books.npy"))
    assert public_web_bucket.http_url("books.npy") in str(caught.value)


def test_an_index_without_its_tokens(store, web_folder):
    bucket = store.bucket(web_folder)
    bucket.delete("web.bin")
    with pytest.raises(FileNotFoundError, match="missing") as caught:
        opened(store, bucket.url("web"))
    assert bucket.url("web.bin") in str(caught.value)


def test_the_loop_goes_on_once_a_deleted_file_is_back(store, web_folder):
    bucket = store.bucket(web_folder)
    batches = iter(stored.loader(opened(store, bucket.url("web")), read_ahead=0))
    seen = stored.taken(batches, 2)
    bucket.delete("web.bin")
    with pytest.raises(FileNotFoundError, match="missing") as caught:
        next(batches)
    assert bucket.url("web.bin") in str(caught.value)
    bucket.put("web.bin", (web_folder / "web.bin").read_bytes())
    assert seen + stored.taken(batches, 2) == stored.right_batches(web_folder, 4)


@pytest.mark.parametrize("path", ["web", "web.idx", ""])
@pytest.mark.parametrize("option", ["access_key_id", "secret_access_key", "session_token"])
def test_wrong_credentials(store, web_bucket, path, option):
    with pytest.raises(PermissionError, match="credentials") as caught:
        opened(store, web_bucket.url(path), **{option: "a-wrong-value"})
    assert f"s3://{web_bucket.name}" in str(caught.value)
    assert store.proxy.counts().requests <= FEW_REQUESTS


def test_a_private_bucket_over_http(web_bucket):
    with pytest.raises(PermissionError, match="denied") as caught:
        Corpus(web_bucket.http_url("web.idx"))
    assert web_bucket.http_url("web.") in str(caught.value)


def test_right_credentials_do_not_open_the_way_for_wrong_ones(store, web_bucket):
    corpus = opened(store, web_bucket.url("web"))
    with pytest.raises(PermissionError):
        opened(store, web_bucket.url("web"), secret_access_key="a-wrong-value")
    assert stored.documents(corpus) == stored.right_documents()
