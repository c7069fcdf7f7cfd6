"""What all ranks together fetch in an epoch, openings included, for each byte that they draw."""

import tarfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from torch.utils.data import ConcatDataset

import shardeck
from benches import records_files as files
from benches import records_trials as trials
from benches.harness import Row
from benches.records_bucket import CHUNK, Remote

# An MDS record starts with the size of each of its two columns.
_MDS_HEADER = 2 * 4


def _stored_in_tars(folder: Path) -> Counter[str]:
    """Each record's bytes, headers and padding included, as Python's tarfile finds them."""
    sizes: Counter[str] = Counter()
    for name in files.SHARD_NAMES:
        with tarfile.open(folder / name) as shard:
            for member in shard:
                padded = member.size + -member.size % tarfile.BLOCKSIZE
                sizes[member.name.partition(".")[0]] += member.offset_data - member.offset + padded
    return sizes


def _drawn(
    urls: list[str], chunk: int, ranks: int, rank: int, _: str
) -> list[tuple[str | None, int]]:
    """Each record's key, if it came from a tar, and its payload."""
    sources = list(map(shardeck.Records, urls))
    options = {"chunk": chunk, "num_replicas": ranks, "rank": rank}
    if len(sources) == 1:
        sampler = shardeck.DistributedSampler(data := sources[0], **options)
    else:
        data = ConcatDataset(sources)
        sampler = shardeck.MixtureSampler(data, [0.7, 0.3], files.RECORDS, **options)
    return [
        # Only MDS knows that a caption is text.
        (
            None if isinstance(each["txt"], str) else each["__key__"],
            len(each["jpg"]) + len(each["txt"]),
        )
        for batch in shardeck.DataLoader(data, files.BATCH, sampler=sampler, collate_fn=list)
        for each in batch
    ]


def fetched(remote: Remote) -> Iterator[Row]:
    tar, mds = f"{remote.url(files.indexed_tar)}/{files.MANIFEST}", remote.url(files.mds)
    in_tars = _stored_in_tars(files.folder(files.tar, remote.scratch))
    cases = [("tar", [tar], CHUNK, ranks) for ranks in (1, 3, 8)]
    cases += [("tar", [tar], 1, 3), ("MDS", [mds], CHUNK, 3)]
    cases += [("a mixture of tar and MDS", [tar, mds], CHUNK, ranks) for ranks in (1, 3, 8)]
    for kind, urls, chunk, ranks in cases:
        remote.proxy.reset_counts()
        jobs = (partial(_drawn, urls, chunk, ranks, rank) for rank in range(ranks))
        drawn = [record for job in jobs for record in trials.result(job)]
        counts, payload = remote.proxy.counts(), sum(size for _, size in drawn)
        stored = sum(in_tars[key] if key else size + _MDS_HEADER for key, size in drawn)
        name = f"Fetched for 1,000 stored bytes of the records drawn, {kind}, {chunk=}, W={ranks}"
        yield Row(name, 1000 * counts.bytes / stored, 1050, "B", at_most=1)
        yield Row("For 1,000 bytes of their payload", 1000 * counts.bytes / payload, 0, "B")
        yield Row("Their requests", counts.requests / len(drawn), 0, "requests/item")
