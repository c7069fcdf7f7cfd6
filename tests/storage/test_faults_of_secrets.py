"""No secret reaches a message, a repr, a manifest, a cache, a pickle or saved state."""

import pickle
import warnings

import pytest
import torch
from support import loopback, stored
from support.stored import opened, shown

from shardeck import Corpus

SECRET = "0pen5esame"
SECRETS = (SECRET, loopback.ACCESS_KEY_ID, loopback.SECRET_ACCESS_KEY, "Signature=")


def assert_no_secret(text):
    assert [secret for secret in SECRETS if secret in text] == [], text[:2000]


def all_that_is_kept(corpus, folder):
    """After a batch under the default tape, which also warns."""
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        loader = stored.loader(corpus, True, read_ahead=0)
        next(iter(loader))
    corpus.save(folder / "all.corpus")
    things = [corpus, *corpus.split("1,1"), loader.dataset, loader, loader.read_stats()]
    things += [pickle.dumps(loader.state_dict()), *(warning.message for warning in warned)]
    torch.save(loader.sampler, folder / "sampler.pt")
    things += map(pickle.dumps, (corpus, loader))
    things += [(file, file.read_bytes()) for file in folder.rglob("*") if file.is_file()]
    return repr(things)


@pytest.mark.parametrize("source", ["options", "environment"])
def test_a_run_keeps_none(store, web_bucket, tmp_path, monkeypatch, capfd, source):
    if source == "environment":
        for name, value in store.environment.items():
            monkeypatch.setenv(name, value)
    options = store.storage_options if source == "options" else None
    corpus = Corpus(web_bucket.url("web"), storage_options=options, cache=tmp_path / "cache")
    kept = all_that_is_kept(corpus, tmp_path)
    assert web_bucket.name in kept
    assert store.endpoint.encode() not in (tmp_path / "all.corpus").read_bytes()
    assert_no_secret(kept + repr(capfd.readouterr()))


@pytest.mark.parametrize("context", [None, pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_worker_and_the_pickles_own_process_have_the_keys(
    store, web_bucket, web_folder, monkeypatch, context
):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another-dummy-key")
    corpus = opened(store, web_bucket.url("web"))
    workers = {"num_workers": 1, "multiprocessing_context": context} if context else {}
    loader = stored.loader(pickle.loads(pickle.dumps(corpus)), **workers)
    assert stored.taken(loader, 2) == stored.right_batches(web_folder, 2)


@pytest.mark.parametrize(
    ("options", "faults"),
    [
        ({"access_key_id": SECRET}, {}),
        ({"secret_access_key": SECRET}, {}),
        ({"session_token": SECRET}, {}),
        ({"session_token": SECRET}, {"outage": "refuse"}),
        ({"session_token": SECRET}, {"unavailable": 1}),
        ({"secret_access_key": SECRET.encode()}, {}),
        ({"secret_access_key": [SECRET]}, {}),
        ({"secret_acces_key": SECRET}, {}),
    ],
)
def test_an_error_shows_none(store, web_bucket, capfd, options, faults):
    store.proxy.set(**faults)
    with pytest.raises((OSError, TypeError, ValueError)) as caught:
        opened(store, web_bucket.url("web"), retry_seconds=0, **options)
    assert_no_secret(shown(caught.value) + repr(capfd.readouterr()))


@pytest.mark.parametrize(
    ("option", "form"),
    [
        # As from a file, or from an editor.
        ("access_key_id", "{secret}\n"),
        ("session_token", "{secret}\n"),
        ("region", "us-east-1\n"),
        ("endpoint", "http://{host} "),
        ("endpoint", "{host}"),
    ],
)
def test_a_malformed_option_is_named_but_not_shown(store, web_bucket, capfd, option, form):
    value = form.format(secret=SECRET, host=store.endpoint.removeprefix("http://"))
    with pytest.raises(ValueError, match=option) as caught:
        opened(store, web_bucket.url("web"), retry_seconds=0, **{option: value})
    assert_no_secret(shown(caught.value) + repr(capfd.readouterr()))


def test_options_of_the_wrong_type_are_not_shown(store, web_bucket):
    with pytest.raises(TypeError, match="storage_options") as caught:
        Corpus(web_bucket.url("web"), storage_options=[SECRET, *store.storage_options.items()])
    assert_no_secret(shown(caught.value))


@pytest.mark.parametrize("outage", [None, "refuse"])
def test_a_password_in_an_endpoint_is_not_shown(store, web_bucket, outage):
    store.proxy.set(outage=outage)
    endpoint = store.endpoint.replace("//", f"//user:{SECRET}@")
    with pytest.raises((OSError, ValueError)) as caught:
        opened(store, web_bucket.url("books"), endpoint=endpoint, retry_seconds=0)
    assert_no_secret(shown(caught.value))


@pytest.mark.parametrize("key", ["web.idx", "books.npy"])
@pytest.mark.parametrize(
    "form",
    [
        "http://user:{secret}@{host}/{path}",
        "http://{host}/{path}?token={secret}",
        "s3://user:{secret}@{path}",
    ],
)
def test_a_secret_in_a_url_is_used_or_refused_but_not_shown(
    store, public_web_bucket, tmp_path, form, key
):
    host, path = store.endpoint.removeprefix("http://"), f"{public_web_bucket.name}/{key}"
    url = form.format(secret=SECRET, host=host, path=path)
    options = store.storage_options if url.startswith("s3") else None
    try:
        text = all_that_is_kept(Corpus(url, storage_options=options), tmp_path)
    except (OSError, ValueError) as error:
        text = shown(error)
    assert_no_secret(text)
