"""Selections and rests, beside numpy and the whole corpus. It writes 7 GB under TMPDIR."""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import shardeck
from benches.corpus import SEQ_LEN, read, write
from benches.harness import Row, seconds

READS, BUILDS = 2000, count()


def gather_and_sum(lengths: NDArray[Any], chosen: NDArray[Any]) -> None:
    lengths[chosen].cumsum()


def selecting(corpus: shardeck.Corpus) -> Iterator[Row]:
    lengths, random = corpus.lengths(), np.random.default_rng(0)
    mask = random.random(len(corpus), np.float32) < 0.5
    numbers = np.flatnonzero(mask)
    ways = {"a mask": mask, "rising numbers": numbers, "shuffled": random.permutation(numbers)}
    for name, chosen in ways.items():
        jobs = partial(corpus.select, chosen), partial(gather_and_sum, lengths, chosen)
        times = seconds(*jobs, repeats=3)
        yield Row(f"Selecting half of 1e8 documents, {name}", *times, "s", "numpy", at_most=3)


def first_sequence(path: Path, seq_len: int = SEQ_LEN, after: Any = None) -> None:
    data = shardeck.Sequences(shardeck.Corpus(path), seq_len, after=after)
    data[len(data) // 3]


def opening(corpus: shardeck.Corpus, folder: Path) -> Iterator[Row]:
    paths = [folder / f"{size}.corpus" for size in (10**8, 10**5)]
    for path in paths:
        corpus.select(np.arange(int(path.stem))).save(path)
    jobs = ("Opening", shardeck.Corpus, 1.2), ("The first sequence of", first_sequence, None)
    for name, job, at_most in jobs:
        times = seconds(*(partial(job, path) for path in paths), repeats=50)
        measure = f"{name} a saved selection, 1e8 documents"
        yield Row(measure, *(time * 1e3 for time in times), "ms", "1e5", at_most=at_most)


def state_after(corpus: shardeck.Corpus, tokens: int) -> dict[str, Any]:
    mix = shardeck.MixtureSampler({"web": shardeck.Sequences(corpus, SEQ_LEN)}, [1])
    batches = shardeck.ScheduledBatchSampler(mix, 1, 1, 10**9)
    batches.seek(update=tokens // SEQ_LEN)
    return batches.state_dict()


def starting_a_rest(path: Path) -> Iterator[Row]:
    states = [state_after(shardeck.Corpus(path), tokens) for tokens in (10**12, 10**6)]
    jobs = (partial(first_sequence, path, 4 * SEQ_LEN, state) for state in states)
    times = (time * 1e3 for time in seconds(*jobs, repeats=50))
    measure = "A state to its rest's first sequence, after 1e12 tokens"
    yield Row(measure, *times, "ms", "1e6", at_most=1.2)


def sequences(corpus: shardeck.Corpus, folder: Path) -> Iterator[Row]:
    random = np.random.default_rng(0)
    corpus.select(random.random(len(corpus)) < 0.5).save(folder / "half.corpus")
    half, state = shardeck.Corpus(folder / "half.corpus"), state_after(corpus, 10**8)
    kinds = (
        ("A sequence of a saved selection", shardeck.Sequences(half, SEQ_LEN), 1.5),
        ("A sequence of a rest", shardeck.Sequences(corpus, SEQ_LEN, after=state), None),
        (
            "The same at 4 times the length",
            shardeck.Sequences(corpus, 4 * SEQ_LEN, after=state),
            None,
        ),
    )
    for name, data, at_most in kinds:
        both = data, shardeck.Sequences(corpus, data.seq_len)
        times = seconds(*(partial(read, each, random, READS) for each in both), repeats=15)
        yield Row(
            name, *(t / READS * 1e6 for t in times), "µs", "the whole corpus", at_most=at_most
        )


def building_a_stage(folder: Path) -> Iterator[Row]:
    """Each source has had two rests, and gains a file."""
    random, counts = np.random.default_rng(0), (1000, 100)
    for file in range(4 * max(counts)):
        documents = random.integers(50_000, size=(20, 50))
        shardeck.Corpus.write(folder / f"{file // 4}_{file % 4}", documents, "uint16")

    def build(corpora: list[shardeck.Corpus], stage: int, state: Any) -> Any:
        # A copy of its text, so that a state which was read before is read again.
        state = state and state | {"order": state["order"] + " " * next(BUILDS)}
        sources = {
            f"{at}": shardeck.Sequences(corpus, 8 * stage, after=state)
            for at, corpus in enumerate(corpora)
        }
        mix = shardeck.MixtureSampler(sources, [1] * len(sources))
        batches = shardeck.ScheduledBatchSampler(mix, None, 5 * len(sources), stage)
        loader = shardeck.DataLoader(mix.concat(), batch_sampler=batches)
        if state:
            loader.load_state_dict(state, remix=True)
        loader.seek(update=stage)
        return loader.state_dict()

    jobs = []
    for sources in counts:
        state = None
        for stage in (1, 2, 3, 4):
            paths = ([folder / f"{at}_{file}" for file in range(stage)] for at in range(sources))
            job = partial(build, list(map(shardeck.Corpus, paths)), stage, state)
            state = job()
        jobs.append(job)
    times = seconds(*jobs, repeats=3)
    yield Row("Building a fourth stage of 1,000 sources", *times, "s", "100 sources", at_most=15)


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield from building_a_stage(folder / "sources")
        yield from sequences(shardeck.Corpus(write(folder / "small", 1, sparse=False)), folder)
        large = write(folder / "large", 100, sparse=True)
        yield from selecting(shardeck.Corpus(large))
        yield from opening(shardeck.Corpus(large), folder)
        yield from starting_a_rest(large)
