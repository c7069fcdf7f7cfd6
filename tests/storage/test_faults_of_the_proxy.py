"""The other tests would pass for nothing if the proxy's faults did not happen."""

from http.client import IncompleteRead
from urllib.request import Request, urlopen

import pytest

CONTENT = bytes(range(256))


@pytest.fixture(scope="module")
def fetch(store):
    bucket = store.bucket()
    bucket.put("file", CONTENT)
    bucket.make_public()

    def ten_bytes():
        with urlopen(Request(bucket.http_url("file"), headers={"Range": "bytes=5-14"})) as response:
            return response.read()

    return ten_bytes


def test_it_counts_what_passes(store, fetch):
    assert fetch() == fetch() == CONTENT[5:15]
    counts = store.proxy.counts()
    assert (counts.requests, counts.bytes, list(counts.keys.values())) == (2, 20, [2])


@pytest.mark.parametrize(
    ("faults", "error", "cause"),
    [
        ({"outage": "refuse"}, OSError, "refused"),
        ({"outage": "reset"}, OSError, "reset"),
        ({"unavailable": 1}, OSError, "503"),
        ({"cut_short": 1}, IncompleteRead, "more expected"),
    ],
)
def test_a_fault_happens_and_ends(store, fetch, faults, error, cause):
    with store.proxy.faults(**faults), pytest.raises(error, match=cause):
        fetch()
    assert fetch() == CONTENT[5:15]


def test_it_can_ignore_a_range(store, fetch):
    store.proxy.set(ignore_range=True)
    assert fetch() == CONTENT
