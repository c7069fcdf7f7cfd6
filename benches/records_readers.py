"""How each library is set up: one process, no workers, and the shuffle that its manual gives.

No peer shuffles a large dataset fully: each mixes a buffer, a block or a few shards at a time.
"""

import io
import json
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

import shardeck
from benches import records_files as files
from benches.records_files import BATCH
from tests.support.processes import ROOT

# Mosaic pins old releases of numpy and transformers, so it is installed without them.
sys.path.append(str(ROOT / "build/record-peers"))


class Place(NamedTuple):
    #: A folder, or its URL in a bucket.
    path: str
    #: An empty folder.
    cache: str

    @property
    def is_remote(self) -> bool:
        return self.path.startswith("s3://")

    @property
    def shards(self) -> list[str]:
        """A bucket's are fetched with curl, which starts far sooner than `aws s3 cp`."""
        folder = self.path.replace("s3:/", os.environ["AWS_ENDPOINT_URL"])
        return [f"{folder}/{name}" for name in files.SHARD_NAMES]


def decode(record: dict[str, Any]) -> dict[str, Any]:
    return {"jpg": np.array(Image.open(io.BytesIO(record["jpg"])).convert("RGB"))}


def _ours(place: Place, name: str = "", chunk: int = 1, decoded: bool = False) -> Any:
    records = shardeck.Records(os.path.join(place.path, name))
    data = records.map(decode) if decoded else records
    if chunk == 1:
        return shardeck.DataLoader(data, BATCH, shuffle=True)
    return shardeck.DataLoader(data, BATCH, sampler=shardeck.DistributedSampler(data, chunk=chunk))


def _webdataset(place: Place, decoded: bool = False) -> Any:
    import webdataset

    data = webdataset.WebDataset(place.shards, shardshuffle=100, detshuffle=True, seed=0)
    data = data.shuffle(1000, seed=0)
    return webdataset.WebLoader(data.map(decode) if decoded else data, batch_size=BATCH)


def _wids(place: Place) -> Any:
    import wids

    shards = [{"url": url, "nsamples": files.RECORDS_A_SHARD} for url in place.shards]
    # By default it would copy local shards into its cache.
    where = {"cache_dir": place.cache} if place.is_remote else {"localname": str}
    data = wids.ShardListDataset(
        shards,
        transformations=lambda found: {"jpg": found[".jpg"].read(), "txt": found[".txt"].read()},
        **where,
    )
    return DataLoader(data, BATCH, sampler=wids.ChunkedSampler(data, shufflefirst=True))


def _mosaic(place: Place) -> Any:
    import streaming

    remote, local = (place.path, place.cache) if place.is_remote else (None, place.path)
    data = streaming.StreamingDataset(remote=remote, local=local, shuffle=True, batch_size=BATCH)
    return streaming.StreamingDataLoader(data, batch_size=BATCH)


def _litdata(place: Place) -> Any:
    import litdata

    cache = place.cache if place.is_remote else None
    # Its state names the cache folder, which differs at a resume.
    data = litdata.StreamingDataset(place.path, cache, shuffle=True, force_override_state_dict=True)
    return litdata.StreamingDataLoader(data, batch_size=BATCH)


def _energon(place: Place) -> Any:
    from megatron import energon

    class Undecoded(energon.TaskEncoder):
        decoder = None
        cookers = (energon.Cooker(energon.stateless(lambda sample: sample)),)

        def batch(self, samples: list[Any]) -> dict[str, list[Any]]:
            return {field: [sample[field] for sample in samples] for field in ("jpg", "txt")}

    data = energon.get_train_dataset(
        _energon_url(place) if place.is_remote else place.path,
        worker_config=energon.WorkerConfig(rank=0, world_size=1, num_workers=0),
        batch_size=BATCH,
        shuffle_buffer_size=100,
        max_samples_per_sequence=100,
        task_encoder=Undecoded(),
        repeat=False,
    )
    return energon.get_savable_loader(data)


def _energon_url(place: Place) -> str:
    """Without the cache of its storage client, each small read would wait for a request."""
    bucket, _, folder = place.path.removeprefix("s3://").partition("/")
    options = {"base_path": bucket, "endpoint_url": os.environ["AWS_ENDPOINT_URL"]}
    profile = {"storage_provider": {"type": "s3", "options": options}, "caching_enabled": True}
    cache = {"size": "10G", "location": f"{place.cache}/files", "check_source_version": False}
    settings = Path(place.cache, "settings.json")
    settings.write_text(json.dumps({"profiles": {"store": profile}, "cache": cache}))
    os.environ["MSC_CONFIG"] = str(settings)
    return f"msc://store/{folder}"


def _load(loader: Any, state: Any) -> Iterable[Any]:
    loader.load_state_dict(state)
    return loader


def _restore(loader: Any, state: Any) -> Iterable[Any]:
    loader.restore_state_rank(state)
    return loader


def _skip_batches(loader: Any, done: int) -> Iterable[Any]:
    return islice(loader, done, None)


def _skip_indices(loader: Any, done: int) -> Iterable[Any]:
    return DataLoader(loader.dataset, BATCH, sampler=list(loader.sampler)[done * BATCH :])


class Reader(NamedTuple):
    name: str
    data: Callable[[Path], Path]
    loader: Callable[[Place], Any]
    #: The loader's method. If it has none, `resume` is given the number of batches that are done.
    save: str | None = "state_dict"
    resume: Callable[[Any, Any], Iterable[Any]] = _load


def ours(**options: Any) -> list[Reader]:
    return [
        Reader("tar", files.indexed_tar, partial(_ours, name=files.MANIFEST, **options)),
        Reader("MDS", files.mds, partial(_ours, **options)),
    ]


WEBDATASET = Reader("webdataset", files.tar, _webdataset, None, _skip_batches)
DECODING_WEBDATASET = WEBDATASET._replace(loader=partial(_webdataset, decoded=True))
LITDATA = Reader("litData", files.chunks, _litdata)
ENERGON = Reader("Energon", files.prepared_tar, _energon, "save_state_rank", _restore)
PEERS = (
    WEBDATASET,
    Reader("wids", files.tar, _wids, None, _skip_indices),
    Reader("Mosaic", files.mds, _mosaic),
    LITDATA,
    ENERGON,
)
