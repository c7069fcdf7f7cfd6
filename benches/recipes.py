"""Planning and resuming a lab's recipe. `python -m benches.recipes FILE` draws the README's."""

import json
import re
import struct
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray

import shardeck
from benches.corpus import write as write_documents
from benches.harness import Row, seconds

SOURCES, TOKENS, FILE = 500, 15 * 10**12, 10**9
#: (length, share of the tokens)
STAGES = ((4096, 0.9), (8192, 0.05), (8192, 0.03), (32768, 0.015), (131072, 0.005))
#: The README's sources: the tokens in each, and in one of its documents.
PICTURED = {"web": (3e12, 1e8), "code": (3e11, 1e7), "math": (3e10, 1e6), "chat": (4e8, 1e3)}
PICTURED["books"] = 2e10, 1e5


def write(prefix: Path, tokens: float, document: float, random: np.random.Generator) -> None:
    """Only its first tokens take room. A plan reads no length, so documents may be few and long."""
    lengths: NDArray[Any] = (random.uniform(0.5, 1.5, int(tokens / document)) * document).astype(
        int
    )
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    arrays = lengths.astype(np.int32), 2 * (lengths.cumsum() - lengths), np.arange(len(lengths) + 1)
    prefix.parent.mkdir(parents=True, exist_ok=True)
    prefix.with_suffix(".idx").write_bytes(header + b"".join(each.tobytes() for each in arrays))
    with prefix.with_suffix(".bin").open("wb") as file:
        file.write(random.integers(1, 50_000, 512, np.uint16).data)
        file.truncate(2 * int(lengths.sum()))


def lab_recipe(folder: Path) -> Path:
    """Sizes follow Zipf's law and weights their square roots, so small ones reach their caps."""
    random, sizes = np.random.default_rng(0), 1 / np.arange(1, SOURCES + 1)
    sizes *= TOKENS / sizes.sum()
    for number, size in enumerate(sizes):
        for file in range(files := round(size / FILE)):
            write(folder / f"s{number}/{file}", size / files, FILE / 1000, random)
        shardeck.Corpus(folder / f"s{number}").save(folder / f"s{number}.corpus")
    stages = [
        {"name": f"stage{at}", "tokens": round(TOKENS * share), "seq_len": length}
        | {"batch_tokens": {0: 2**22, TOKENS // 1000: 2**24}}
        | {"weights": {f"s{n}": round(s**0.5 * random.uniform(1, 2)) for n, s in enumerate(sizes)}}
        for at, (length, share) in enumerate(STAGES)
    ]
    sources = {f"s{n}": {"path": f"s{n}.corpus", "max_laps": 2} for n in range(SOURCES)}
    path = folder / "recipe.yaml"
    path.write_text(yaml.safe_dump({"validation": "0.1%", "sources": sources, "stages": stages}))
    return path


def command(*arguments: Any) -> str:
    words = [sys.executable, "-m", "shardeck", *map(str, arguments)]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def first_batch(path: Path, state: Any) -> None:
    shardeck.Recipe(path).stages(state)[0].loader(1, num_replicas=32, rank=0).peek()


def rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        path = lab_recipe(Path(name))
        planned = json.loads(command("plan", path, "--json"))["sources"]
        lowered = len({row["source"] for row in planned if "max_laps" in row["note"]})
        whole, start = seconds(partial(command, "plan", path), partial(command, "--version"))
        measure = f"`shardeck plan` of 15e12 tokens, 500 sources ({lowered} capped), five stages"
        yield Row(measure, whole, 2, "s", at_most=1)
        yield Row("Of that, starting Python and importing", start, 0, "s")
        for stage in shardeck.Recipe(path).stages():
            (loader := stage.loader(1)).seek(update=stage.updates.stop)
        loader.seek(update=stage.updates[-1])
        starts = (partial(first_batch, path, state) for state in (loader.state_dict(), None))
        measure = "From that recipe and a state of its last stage to a batch"
        yield Row(measure, *seconds(*starts, repeats=3), "s", "from no state")
        corpus = shardeck.Corpus(write_documents(Path(name, "documents"), 100, sparse=True))
        share = np.flatnonzero(np.random.default_rng(0).random(len(corpus), np.float32) < 0.01)
        jobs = partial(corpus.sample, corpus.num_tokens // 100), partial(corpus.select, share)
        measure = "A sample of a hundredth of 1e8 documents"
        yield Row(measure, *(1e3 * t for t in seconds(*jobs)), "ms", "selecting as many")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for source, counts in PICTURED.items():
            write(Path(temporary, source), *counts, np.random.default_rng(0))
        (text,) = re.findall(r"```yaml\n(.*?)```", Path("README.md").read_text(), re.S)
        (recipe := Path(temporary, "recipe.yaml")).write_text(text)
        print(command("plan", recipe, "--plot", sys.argv[1]))
