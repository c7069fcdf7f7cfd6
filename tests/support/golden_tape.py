"""Recomputes the golden tapes through the public API alone, and prints them as their file has them.

A case in `fixtures/golden_tape.json` must never change: saved runs depend on the spans, and saved
state on the description.
"""

import hashlib
import json
import tempfile
from itertools import pairwise
from pathlib import Path

import shardeck
from support import corpora
from support.released import without_notes

CASES = json.loads((Path(__file__).parent.parent / "fixtures/golden_tape.json").read_text())


def corpus_of(case, folder):
    documents = corpora.numbered((7 * d * d + 3 * d + 20) % 23 for d in range(case["documents"]))
    if prefixes := case.get("files"):  # in the order in which a glob must take them
        cuts = (len(documents) * at // len(prefixes) for at in range(len(prefixes) + 1))
        for prefix, (start, stop) in zip(prefixes, pairwise(cuts), strict=True):
            (folder / prefix).parent.mkdir(parents=True, exist_ok=True)
            corpora.megatron(folder / prefix, documents[start:stop])
        return shardeck.Corpus(folder / "**" / "*.bin")
    return written(documents, case["indexed"], folder)


def written(documents, indexed, folder):
    folder.mkdir(exist_ok=True)
    if indexed:
        return shardeck.Corpus(corpora.megatron(folder / "0", documents))
    return shardeck.Corpus([corpora.npy(folder / f"{at}", [d]) for at, d in enumerate(documents)])


def state_after(case, corpus, folder):
    """Each stage has a share of the documents, a length, a kind of sampler and a count of draws."""
    state = None
    for share, seq_len, kind, draws in case.get("stages", ()):
        # A copy, since a rest may not go on into what a split has held out.
        documents = corpora.as_lists(corpus.split([share, 1 - share])[0])
        start = written(documents, case["indexed"], folder / f"until {share}")
        data = shardeck.Sequences(start, seq_len, seed=3, after=state)
        sampler = shardeck.DistributedSampler(data, seed=4, shuffle=kind != "in sequence")
        if kind == "mixture":
            sampler = shardeck.MixtureSampler([5, data], [1, 3], seed=4)
        batches = shardeck.ScheduledBatchSampler(sampler, 1, 1, draws)
        batches.seek(update=draws)
        state = batches.state_dict()
    return state


def digest(values):
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def recomputed(case, folder):
    corpus = corpus_of(case, folder)
    if step := case.get("select"):
        count = case.get("selected", len(corpus) * 3 // 2)
        corpus = corpus.select([d * step % len(corpus) for d in range(count)])
    if shares := case.get("by file"):
        corpus = corpus.split(shares, by="file")[0]
    data = shardeck.Sequences(corpus, **case["options"], after=state_after(case, corpus, folder))
    lap = [data.spans(index, case["lap"]) for index in range(len(data))]
    order = json.loads(shardeck.DistributedSampler(data).state_dict()["order"])
    assert list(order["data"]) == ["dataset"]
    (description,) = order["data"]["dataset"]
    found = {"first spans": list(map(list, lap[0][:3])), "all spans": digest(lap)}
    if "files" in case:
        found["all tokens"] = digest(corpora.as_lists(corpus))
    return case | found | {"description": without_notes(description)}


def main():
    lines = []
    for case in CASES:
        # Windows does not delete a file that is still mapped.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            lines.append(json.dumps(recomputed(case, Path(folder))))
    print("[", ",\n".join(lines), "]", sep="\n")


if __name__ == "__main__":
    main()
