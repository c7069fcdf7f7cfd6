"""A fault that passes costs only time. One that lasts gets an error, and loses nothing."""

import logging
import re
import threading
import time

import numpy as np
import pytest
from support import stored
from support.stored import opened, right_batches, taken

from shardeck import Corpus, DataLoader, Sequences
from shardeck._sources import Draws

LASTING = [
    ({"outage": "refuse"}, "connection"),
    ({"outage": "reset"}, "connection"),
    ({"unavailable": 1}, "503"),
    ({"cut_short": 1}, "connection"),
    ({"error_page": 1}, "error page"),
]


@pytest.mark.parametrize("shuffle", ["cuts", True])
def test_slow_refused_and_broken_reads_give_the_right_tokens(
    store, web_folder, web_bucket, shuffle
):
    spoilt = dict.fromkeys(("unavailable", "cut_short", "error_page", "weak_tag"), 0.08)
    store.proxy.set(slow=0.05, slow_seconds=0.5, **spoilt)
    loader = stored.loader(opened(store, web_bucket.url("web")), shuffle, read_ahead=8)
    assert taken(loader, 25) == right_batches(web_folder, 25, shuffle)
    counts = store.proxy.counts()
    assert min(getattr(counts, fault) for fault in ("slow", *spoilt)) > 0
    assert loader.read_stats()["retries"] > 0


@pytest.mark.parametrize("fault", ["unavailable", "cut_short", "error_page"])
def test_a_listing_is_retried(store, web_bucket, fault):
    store.proxy.set(**{fault: 0.7}, only="list-type", seed=4)
    corpus = opened(store, web_bucket.url())
    assert getattr(store.proxy.counts(), fault) > 0
    assert stored.documents(corpus) == stored.right_documents()


def test_a_read_that_hangs_is_asked_for_again(store, web_bucket):
    corpus = opened(store, web_bucket.url("web"))
    store.proxy.set(slow=0.2, slow_seconds=600, seed=1)
    assert corpus[0].tolist() == list(range(stored.LENGTHS[0]))
    assert store.proxy.counts().slow > 0


@pytest.mark.parametrize("outage", ["refuse", "reset"])
def test_an_outage_within_the_retries_is_not_noticed(store, web_folder, web_bucket, outage):
    loader = stored.loader(opened(store, web_bucket.url("web")), read_ahead=2)
    batches = iter(loader)
    seen = taken(batches, 2)
    store.proxy.set(outage=outage)
    threading.Timer(0.3, store.proxy.set).start()
    assert seen + taken(batches, 8) == right_batches(web_folder, 10)
    assert loader.read_stats()["retries"] > 0


@pytest.mark.parametrize("read_ahead", [0, 2])
@pytest.mark.parametrize(("faults", "cause"), LASTING)
def test_the_loop_goes_on_after_an_outage_longer_than_the_retries(
    store, web_folder, web_bucket, faults, cause, read_ahead
):
    corpus = opened(store, web_bucket.url("web"), retry_seconds=0.2)
    batches = iter(stored.loader(corpus, read_ahead=read_ahead))
    seen = taken(batches, 2)
    with store.proxy.faults(**faults), pytest.raises(ConnectionError, match=cause) as caught:
        seen.extend(taken(batches, 1)[0] for _ in range(8))
    assert web_bucket.url("web.") in str(caught.value)
    assert "retries" in str(caught.value)
    assert seen + taken(batches, 12 - len(seen)) == right_batches(web_folder, 12)


@pytest.mark.parametrize(("faults", "cause"), LASTING)
def test_an_outage_at_the_opening(store, web_bucket, faults, cause):
    with store.proxy.faults(**faults), pytest.raises(ConnectionError, match=cause) as caught:
        opened(store, web_bucket.url("web"), retry_seconds=0.2)
    assert f"s3://{web_bucket.name}" in str(caught.value)


def test_a_long_wait_is_logged_with_its_cause(store, web_folder, web_bucket):
    class Mending(logging.Handler):
        def emit(self, record):
            logged.append((record.levelname, record.getMessage()))
            store.proxy.set()

    logged, batches = [], iter(stored.loader(opened(store, web_bucket.url("web"))))
    store.proxy.set(unavailable=1)
    logging.getLogger("shardeck").addHandler(handler := Mending())
    try:
        assert taken(batches, 2) == right_batches(web_folder, 2)
    finally:
        logging.getLogger("shardeck").removeHandler(handler)
    level, message = logged[0]
    cause = rf"{web_bucket.url('web')}\.\w+: .*HTTP 503 SlowDown.* for up to 2\d\d s more"
    assert level == "WARNING"
    assert re.fullmatch(r"shardeck: storage has answered, after \d+ s", logged[-1][1])
    assert re.fullmatch(rf"shardeck: waiting for storage, \d+ s so far: {cause}", message)


def test_a_server_that_ignores_range(store, public_web_bucket):
    store.proxy.set(ignore_range=True)
    with pytest.raises(OSError, match="Range") as caught:
        Corpus(public_web_bucket.http_url("web.idx"), storage_options={"retry_seconds": 0})
    assert public_web_bucket.http_url("web.") in str(caught.value)
    assert store.proxy.counts().requests <= 8


def test_a_server_that_begins_to_ignore_range(store, web_folder, public_web_bucket):
    corpus = opened(store, public_web_bucket.url("web"), retry_seconds=0.2)
    batches = iter(stored.loader(corpus, read_ahead=0))
    seen = taken(batches, 2)
    with store.proxy.faults(ignore_range=True), pytest.raises(OSError, match="Range") as caught:
        next(batches)
    assert public_web_bucket.url("web.") in str(caught.value)
    assert seen + taken(batches, 2) == right_batches(web_folder, 4)


@pytest.mark.parametrize("is_checked", [False, True])
def test_reads_that_wait_for_one_request_share_its_failure(store, web_bucket, tmp_path, is_checked):
    corpus = opened(store, web_bucket.url("web"), retry_seconds=0.3)
    if not is_checked:
        corpus.save(tmp_path / "web.corpus")
        corpus = opened(store, tmp_path / "web.corpus", retry_seconds=0.3)
    data = Sequences(corpus, stored.SEQ_LEN, shuffle="cuts")._shardeck_source
    store.proxy.set(unavailable=1)
    store.proxy.reset_counts()
    (ticket,) = data.will_need(Draws(np.arange(200)))
    while not ticket.is_ready:
        time.sleep(0.05)
    # Taking turns at their one file or page, each would make several requests.
    assert 0 < store.proxy.counts().requests < 200


def test_a_store_that_is_only_busy_is_not_swamped_with_rivals(store, web_bucket):
    corpus = opened(store, web_bucket.url("web"), timeout=20)
    store.proxy.set(slow=0.5, slow_seconds=1.5)
    data = Sequences(corpus, stored.SEQ_LEN, shuffle="cuts")
    loader = DataLoader(data, 250, shuffle=True, read_ahead=0)
    next(iter(loader))
    # The credit at the start, and a tenth of the reads.
    stats = loader.read_stats()
    assert stats["retries"] <= 32 + stats["requests"] // 10 < store.proxy.counts().slow
