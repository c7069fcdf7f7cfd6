"""A write that is stopped at any of its system calls leaves the old version or the new one."""

import shutil
import subprocess
import sys
from itertools import count

import pytest
from support.corpora import as_lists

from shardeck import Corpus, Sequences

pytestmark = pytest.mark.filterwarnings("ignore:shardeck. another write")
OLD, NEW = [[1, 2, 3], [4, 5]], [[6, 7], [8, 9, 10]]


def writing(old_masks, new_masks):
    def prepare(folder):
        Corpus.write(folder / "a b", OLD, "uint16", old_masks)

    return prepare, lambda folder: Corpus.write(folder / "a b", NEW, "uint16", new_masks), "."


def saving(old, new):
    def prepare(folder):
        old(Corpus.write(folder / "web", OLD + NEW, "uint16")).save(folder / "a.corpus")

    return prepare, lambda folder: new(Corpus(folder / "web")).save(folder / "a.corpus"), "a.corpus"


JOBS = {
    "tokens": writing(None, None),
    "masks": writing([[0, 1, 0], [1, 1]], [[1, 0], [1, 1, 0]]),
    "masks that go": writing([[0, 1, 0], [1, 1]], None),
    "masks that come": writing(None, [[1, 0], [1, 1, 0]]),
    "a manifest": saving(lambda corpus: corpus, lambda corpus: corpus.split("1,1")[1]),
    "a selection": saving(lambda c: c.select([0, 1]), lambda c: c.select([3, 1])),
    "a selection in a manifest's place": saving(lambda c: c, lambda c: c.select([3, 1])),
}


def version(folder, name):
    """It follows the advice of an error, as a user would."""
    try:
        corpus = Corpus(folder / name)
    except ValueError as error:
        commands = str(error).partition("has been moved already: ")[2]
        assert commands, error  # noqa: PT017 (only some stops give one)
        subprocess.run(commands, shell=True, cwd=folder, check=False, capture_output=True)
        corpus = Corpus(folder / name)
    return as_lists(corpus), as_lists(Sequences(corpus, 4, shuffle=False)[0])


def at_system_calls(job, act):
    """Runs `act` before and after each call that the job's own code makes into the system."""

    def profile(frame, event, function):
        owner = getattr(function, "__self__", None)
        module = getattr(owner, "__name__", type(owner).__module__)
        own = ("writer.py", "drafts.py", "manifest.py", "manifests.py")
        is_own = frame.f_code.co_filename.endswith(own)
        if event in ("c_call", "c_return") and is_own and module in ("posix", "io", "_io"):
            act()

    sys.setprofile(profile)
    try:
        job()
    finally:
        sys.setprofile(None)


@pytest.fixture(params=JOBS)
def job(request, tmp_path):
    prepare, write, name = JOBS[request.param]
    prepare(tmp_path / "old")
    write(shutil.copytree(tmp_path / "old", tmp_path / "new"))
    versions = [version(tmp_path / each, name) for each in ("old", "new")]
    assert versions[0] != versions[1]
    return write, name, versions


def test_a_kill(tmp_path, job):
    """It leaves what the disk has at that moment."""
    (write, name, versions), folder = job, shutil.copytree(tmp_path / "old", tmp_path / "work")
    left, numbers = [], count()
    at_system_calls(
        lambda: write(folder),
        lambda: left.append(shutil.copytree(folder, tmp_path / f"killed{next(numbers)}")),
    )
    again = [shutil.copytree(each, f"{each}-again") for each in left]
    found = [versions.index(version(each, name)) for each in left]
    assert (found[0], found[-1], found) == (0, 1, sorted(found))
    for each in map(type(folder), again):
        write(each)
        assert version(each, name) == versions[1]
        assert len(list(each.glob("*.selection"))) <= 1


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # a file left open
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_ctrl_c_or_a_full_disk(tmp_path, job, error):
    (write, name, versions), found = job, set()
    for stop in count():
        folder, calls = shutil.copytree(tmp_path / "old", tmp_path / f"stopped{stop}"), count()

        def act(calls=calls, stop=stop):
            if next(calls) == stop:
                raise error

        try:
            at_system_calls(lambda folder=folder: write(folder), act)
        except error:
            Corpus(folder / name)  # It opens with no step to take first.
            found.add(versions.index(version(folder, name)))
        if next(calls) <= stop:
            break
    assert found == {0, 1}
