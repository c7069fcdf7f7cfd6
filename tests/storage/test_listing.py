"""A path means in a bucket what it means on a disk, and costs the requests that it should."""

import pickle
from urllib.parse import quote

import pytest
from support import corpora
from support.corpora import as_lists, numbered
from support.identity import serving

from shardeck import Corpus, DataLoader, Sequences
from shardeck._corpus.opening import open_files
from shardeck._files import Settings

ODD = ["a b", "100%", "a%20b", "a+b", "a#b", "a&b=c", "é", "語", "A", "a~b"]
PREFIXES = [
    *("0", "1", "web/0", "web/1", "web/2", "web/.hidden", "web/deep/er/0", "web2/0"),
    *(f"numbers/{number}" for number in range(12)),
    *("nested/part1/0/x", "nested/part1/1/x", "nested/part10/0/x", "nested/part1-b/0/x"),
    *("gap/0", "gap/1", "gap/3", "two/train", "two/valid", "both", "both/0", "v[2]/0"),
    *("unfinished/0", "half/0", "half/1"),
    *(f"odd/{name}/{name}" for name in ODD),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each prefix has one token: its place in the list."""
    folder = tmp_path_factory.mktemp("listed")
    for token, prefix in enumerate(PREFIXES):
        (folder / prefix).parent.mkdir(parents=True, exist_ok=True)
        corpora.megatron(folder / prefix, [[token]])
    (folder / "half/1.idx").unlink()
    (folder / "unfinished/1.bin.part").write_bytes(b"1234")
    (folder / "web/README.md").write_text("notes")
    (folder / "empty").mkdir()
    return folder


@pytest.fixture(scope="module", params=["plain", "with folder markers"])
def bucket(request, store, folder):
    bucket = store.bucket(folder)
    bucket.make_public()
    if request.param != "plain":  # as a console makes them
        for inner in filter(lambda path: path.is_dir(), folder.rglob("*")):
            bucket.put(f"{inner.relative_to(folder).as_posix()}/", b"")
    return bucket


def outcome(root, paths, **options):
    """The prefixes in their order, and the refusal without the root."""
    paths = root + paths if isinstance(paths, str) else [root + path for path in paths]
    opened = open_files(
        paths,
        None,
        None,
        None,
        None,
        Settings.checked(None, options.get("storage_options"), None),
        has_doubts=False,
    )
    found = [PREFIXES[token] for (token,) in Corpus(opened)]
    try:
        Corpus(paths, **options)
    except ValueError as error:
        return found, [str(error).replace(root, "")]
    return found, []


WEB = ["web/0", "web/1", "web/2"]
NESTED = ["nested/part1-b/0/x", "nested/part1/0/x", "nested/part1/1/x", "nested/part10/0/x"]


@pytest.mark.parametrize(
    ("paths", "expected", "refusal"),
    [
        *((path, ["web/1"], None) for path in ("web/1", "web/1.bin", "web/1.idx")),
        *((path, WEB, None) for path in ("web", "web/", "web/*", "web/?", "web/*.idx", "w?b")),
        ("", ["0", "1", "both"], "names differ"),
        ("[01].bin", ["0", "1"], None),
        ("web/[!0].bin", WEB[1:], None),
        ("web/.*", ["web/.hidden"], None),
        ("web*/0.bin", ["web/0", "web2/0"], ...),
        ("web/**", [*WEB, "web/deep/er/0"], ...),
        ("**/er/*.bin", ["web/deep/er/0"], None),
        ("nested/**/*.bin", NESTED, ...),
        ("nested/*/*/x", NESTED, ...),
        ("numbers", sorted(f"numbers/{number}" for number in range(12)), None),
        (["web/2", "numbers/1?", "0.idx"], ["web/2", "numbers/10", "numbers/11", "0"], None),
        ("gap", ["gap/0", "gap/1", "gap/3"], "it lacks gap/2.bin"),
        ("two", ["two/train", "two/valid"], "may be held out"),
        ("both", ["both"], "both a Megatron prefix and a folder"),
        ("both/", ["both/0"], None),
        ("v[2]/*.bin", ["v[2]/0"], None),
        ("unfinished", ["unfinished/0"], "misnamed: unfinished/1.bin.part"),
        ("half/*.idx", ["half/0"], "index are missing: half/1.bin"),
        ("odd/*/*", sorted(f"odd/{name}/{name}" for name in ODD), "names differ"),
        ([f"odd/{name}" for name in ODD], [f"odd/{name}/{name}" for name in ODD], None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bucket_sorts_and_refuses_as_a_disk_does(store, folder, bucket, paths, expected, refusal):
    found, refused = outcome(bucket.url(), paths, storage_options=store.storage_options)
    assert (found, refused) == outcome(f"{folder}/", paths)
    assert found == expected
    if refusal is not ...:  # which leaves it to the disk
        assert [refusal in text for text in refused] == [True] * (refusal is not None)


def test_a_bucket_needs_no_last_slash(store, bucket):
    with pytest.raises(ValueError, match=r"names differ.*/both\.bin"):
        Corpus(f"s3://{bucket.name}", storage_options=store.storage_options)


@pytest.mark.parametrize(
    "path", ["we", "web/7", "web/*.npy", "nested", "empty", "none/**", "web/*.md"]
)
def test_nothing_is_found_where_a_disk_has_nothing(store, folder, bucket, path):
    for root in (f"{folder}/", bucket.url()):
        with pytest.raises(FileNotFoundError) as caught:
            Corpus(root + path, storage_options=store.storage_options)
        assert caught.value.filename == root + path


def test_plain_http_takes_quoted_names_and_no_folder(bucket):
    prefixes = [f"odd/{name}/{name}" for name in ODD]
    assert outcome(bucket.http_url(), list(map(quote, prefixes))) == (prefixes, [])
    with pytest.raises(FileNotFoundError, match="plain HTTP has no listing"):
        Corpus(bucket.http_url("web"))


@pytest.fixture(scope="module")
def shards(store, tmp_path_factory):
    """The URL of 30 prefixes, each of 1,000 consecutive tokens, and of their manifest."""
    folder, documents = tmp_path_factory.mktemp("shards"), numbered([10] * 3000)
    for at in range(30):
        corpora.megatron(folder / f"{at:02}", documents[at * 100 :][:100])
    Corpus(folder).save(folder / "all.corpus")
    return store.bucket(folder).url()


def test_a_folder_is_listed_once_and_each_small_file_is_read_once(store, shards):
    Corpus(shards, storage_options=store.storage_options)
    counts = store.proxy.counts()
    assert counts.listings == 1
    assert counts.requests <= 1 + 2 * 30 + 1  # One asks whether the folder is a prefix.


def test_a_manifest_opens_with_one_request(store, shards):
    corpus = Corpus(f"{shards}all.corpus", storage_options=store.storage_options)
    DataLoader(Sequences(corpus, 16, shuffle="cuts"), 4, shuffle=True).state_dict()
    assert store.proxy.counts().requests == 1


@pytest.mark.parametrize("name", ["", "all.corpus"])
def test_unpickling_takes_no_request(store, shards, name):
    most, rest = Corpus(shards + name, storage_options=store.storage_options).split("9,1")
    pickled = pickle.dumps((Sequences(most, 16, shuffle="cuts"), rest))
    store.proxy.reset_counts()
    data, rest = pickle.loads(pickled)
    DataLoader(data, 4, shuffle=True).state_dict()
    assert store.proxy.counts().requests == 0
    assert as_lists(rest.split("1,299")[0]) == [list(range(27_000, 27_010))]


def test_the_first_batch_of_cuts_touches_only_the_files_that_it_reads(store, shards):
    corpus = Corpus(f"{shards}all.corpus", storage_options=store.storage_options)
    data = Sequences(corpus, 16, shuffle="cuts", isolate_documents=False)
    batch = next(iter(DataLoader(data, 4, shuffle=True, read_ahead=0)))
    tokens = [*batch["input_ids"].flatten().tolist(), *batch["targets"].flatten().tolist()]
    read = {f"{token // 1000:02}.{suffix}" for token in tokens for suffix in ("bin", "idx")}
    assert {key.partition("/")[2] for key in store.proxy.counts().keys} == {"all.corpus", *read}


def test_the_default_tape_tells_its_cost_once(store, shards, monkeypatch):
    corpus = Corpus(f"{shards}all.corpus", storage_options=store.storage_options)
    Sequences(corpus, 20)  # A cost of less than a dollar is not worth a word.
    monkeypatch.setattr("shardeck._base.costs._DOLLARS_A_REQUEST", 1)
    for shuffle in ("cuts", False):  # Any warning here is an error.
        Sequences(corpus, 20, shuffle=shuffle)
    with pytest.warns(UserWarning, match='3.0 a sequence and 4,500 a lap.*shuffle="cuts"'):
        data = Sequences(corpus, 20)
    for other in (corpus, *corpus.split("9,1")):
        Sequences(other, 40)
    pickle.loads(pickle.dumps(data))[0]


def test_no_cost_is_told_for_a_mount_or_for_files_with_no_index(store, tmp_path, monkeypatch):
    monkeypatch.setattr("shardeck._base.costs._DOLLARS_A_REQUEST", 1)
    Sequences(Corpus(corpora.megatron(tmp_path / "web", numbered([9] * 9)), mmap=False), 4)
    corpora.npy(tmp_path / "line", numbered([99]))
    url = store.bucket(tmp_path).url("line.npy")
    Sequences(Corpus(url, storage_options=store.storage_options), 4)  # A warning would raise.


@pytest.fixture
def served(store, tmp_path):
    """A bucket that the proxy answers for, since MinIO refuses odd keys."""
    store.proxy.serve((bucket := store.bucket()).name, tmp_path)
    return bucket


def test_an_odd_key_is_passed_over(store, served, tmp_path):
    (tmp_path / "web/x\ty").mkdir(parents=True)
    corpora.megatron(tmp_path / "web/0", [[7]])
    for name in ("Icon\r", "x\ty/notes"):
        (tmp_path / "web" / name).touch()
    for path in ("web", "web/**"):
        assert as_lists(Corpus(served.url(path), storage_options=store.storage_options)) == [[7]]


def test_a_listing_that_is_cut_and_has_no_token_goes_on(store, served, tmp_path):
    for number in range(1000):  # a page of them
        (tmp_path / f".{number}").touch()
    corpora.megatron(tmp_path / "0", [[7]])
    store.proxy.set(drop_tokens=True)
    assert as_lists(Corpus(served.url(), storage_options=store.storage_options)) == [[7]]
    assert store.proxy.counts().listings == 2


def test_a_listing_that_cannot_go_on_is_refused(store):
    page = "<Contents><Key>0.npy</Key></Contents><IsTruncated>true</IsTruncated>"
    with (
        serving(lambda _: (200, f"<ListBucketResult>{page}</ListBucketResult>".encode())) as server,
        pytest.raises(OSError, match="cuts its listing short"),
    ):
        Corpus("s3://web/", storage_options=store.storage_options | {"endpoint": server})
