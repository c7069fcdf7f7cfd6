"""A mount that gives EIO, ESTALE or ETIMEDOUT costs only time, and no file is taken for missing."""

import glob
import os
from contextlib import ExitStack
from pathlib import Path

import pytest
from support import corpora, stored
from support.corpora import as_lists
from support.mount import NoFuse, slow_mount

from shardeck import Corpus
from shardeck._files import Places, Settings

BRIEF = {"retry_seconds": 0.1}


@pytest.fixture(scope="module")
def mount(tmp_path_factory):
    """Its path, and a function that sets the share of calls that fail."""
    folder, failures = (
        tmp_path_factory.mktemp("mounted"),
        tmp_path_factory.mktemp("mount") / "share",
    )
    stored.write(folder)
    for token in range(4):
        (folder / f"parts/{token}").mkdir(parents=True)
        corpora.megatron(folder / f"parts/{token}/x", [[token]])
    failures.write_text("0")
    with ExitStack() as mounted:
        try:
            point = mounted.enter_context(slow_mount(folder, 0, failures))
        except NoFuse as error:
            pytest.skip(str(error))
        yield point, lambda share: failures.write_text(str(share))


@pytest.fixture
def failing(mount):
    yield mount[1]
    mount[1](0)


def test_reads_go_on(mount, failing, web_folder):
    loader = stored.loader(Corpus(f"{mount[0]}/web", mmap=False), True)
    failing(0.1)
    assert stored.taken(loader, 20) == stored.right_batches(web_folder, 20, True)
    assert loader.read_stats()["retries"] > 0


def test_reads_of_files_that_are_not_mapped_go_on(mount, failing, web_folder):
    corpus = Corpus(f"{mount[0]}/web")
    failing(0.03)
    assert stored.taken(stored.loader(corpus), 10) == stored.right_batches(web_folder, 10)
    assert stored.documents(corpus) == stored.right_documents()


@pytest.mark.usefixtures("mount")  # for its skip
@pytest.mark.parametrize("mmap", [None, True])
def test_a_mounts_files_are_mapped_only_if_that_is_asked_for(web_folder, mmap):
    with slow_mount(web_folder, 0) as point:
        corpus = Corpus(f"{point}/web", mmap=mmap)
        assert stored.documents(corpus) == stored.right_documents()
        assert (point in Path("/proc/self/maps").read_text()) == bool(mmap)
        del corpus


def test_opening_loses_no_file(mount, failing):
    failing(0.02)
    for _ in range(5):
        corpus = Corpus(f"{mount[0]}/parts/*/*.idx", mmap=False)
        assert as_lists(corpus) == [[token] for token in range(4)]


@pytest.mark.parametrize("path", ["web", "parts/0", "parts/*/*.idx"])
def test_an_outage_at_the_opening_is_no_missing_file(mount, failing, path):
    failing(1)
    with pytest.raises(ConnectionError, match="retries for"):
        Corpus(f"{mount[0]}/{path}", storage_options=BRIEF)


@pytest.mark.parametrize("mmap", [None, False])
def test_the_loop_goes_on_after_a_long_outage(mount, failing, web_folder, mmap):
    corpus = Corpus(f"{mount[0]}/web", mmap=mmap, storage_options=BRIEF)
    batches = iter(stored.loader(corpus, read_ahead=0))
    failing(1)
    with pytest.raises(ConnectionError, match=r"retries for .*web\."):
        next(batches)
    failing(0)
    assert stored.taken(batches, 2) == stored.right_batches(web_folder, 2)


@pytest.mark.parametrize(
    "pattern",
    ["*", "**", "*/*", "**/x", "a/**/?", "a/../*/x", ".*/x", "*/.*", "link/*", "[ab]/", "a//x"],
)
def test_a_glob_means_what_pythons_does(tmp_path, monkeypatch, pattern):
    for name in ("x", "a/x", "a/.y", "a/in/z", "b/x/x", ".c/x"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for name, target in (("link", "a"), ("broken", "gone"), ("circle", "circle")):
        (tmp_path / name).symlink_to(target)
    monkeypatch.chdir(tmp_path)
    place = Places(Settings().storage()).of(".")
    for each in (pattern, f"{tmp_path}/{pattern}"):
        expected = [path for path in glob.glob(each, recursive=True) if not os.path.isdir(path)]
        assert sorted(place.glob(each)) == sorted(path.replace("//", "/") for path in expected)
