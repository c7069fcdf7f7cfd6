"""Shards from their makers' own writers give what their makers' own readers give."""

import io
import json
import os
import runpy
import shlex
import subprocess
from decimal import Decimal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from support.command import run
from support.processes import ROOT

import shardeck
from hosts.others.makers import import_makers

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def makers():
    return import_makers()


@pytest.fixture(params=["disk", "bucket"])
def open_records(request, tmp_path_factory, monkeypatch):
    """Opens a folder where it lies, or a copy of it in a bucket."""
    if request.param == "disk":
        return shardeck.Records
    store = request.getfixturevalue("store")
    for name, value in store.environment.items():
        monkeypatch.setenv(name, value)

    def from_a_bucket(folder):
        url, scratch = store.bucket(folder).url(), tmp_path_factory.mktemp("manifest")
        if not (folder / "index.json").exists():
            status, _, errors = run(f"index {url} --save {scratch / 'all.records'}")
            assert status == 0, errors
            url = scratch / "all.records"
        return shardeck.Records(url, cache=scratch / "cache")

    return from_a_bucket


def picture(number):
    shape = (5 + number % 7, 4 + number % 3, 3)
    return Image.fromarray(np.random.default_rng(number).integers(256, size=shape, dtype=np.uint8))


def jpeg(number):
    picture(number).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def read_both_ways(records):
    """By index, and in shuffled batches, whose reads are started early and joined."""
    order = shardeck.DistributedSampler(records, chunk=4)
    indices = order.indices().tolist()
    loader = shardeck.DataLoader(records, 7, sampler=order, collate_fn=list)
    loaded = dict(zip(indices, (item for batch in loader for item in batch), strict=True))
    return [[items[at] for at in range(len(records))] for items in (records, loaded)]


def assert_as_webdataset(makers, records, folder, count):
    shards = sorted(map(str, folder.glob("*.tar")))
    expected = [
        {
            field: value
            for field, value in item.items()
            if field not in ("__url__", "__local_path__")
        }
        for item in makers.webdataset.WebDataset(shards, shardshuffle=False)
    ]
    assert len(expected) == count
    assert read_both_ways(records) == [expected, expected]


def test_webdatasets_shard_writer(makers, open_records, tmp_path):
    with makers.webdataset.ShardWriter(
        str(tmp_path / "%03d.tar"), maxcount=17, verbose=0
    ) as writer:
        for number in range(60):
            item = {
                "__key__": f"part.{number % 3}/{'é' * number}{number % 20}",
                "jpg": picture(number),
                "seg.png": picture(number + 1),
                "cls": number,
                "txt": "猫" * number,
                "json": {"number": number},
                "bin": bytes(500 + number),  # Its end passes the end of a tar's block.
            }
            writer.write(item | ({"npy": np.arange(number)} if number % 4 == 0 else {}))
    assert_as_webdataset(makers, open_records(tmp_path), tmp_path, 60)


def test_img2datasets_writer_with_failed_downloads(makers, open_records, tmp_path):
    texts = dict.fromkeys(("caption", "url", "key", "status", "error_message"), pa.string())
    schema = pa.schema(texts | {"similarity": pa.float64(), "width": pa.int32()})
    rng, kept = np.random.default_rng(0), []
    # Each shard's rows, and the share of them that fail. 130 rows make two row groups.
    for shard, (rows, failing) in enumerate([(130, 0.3), (9, 1), (1, 0), (40, 0.6)]):
        writer = makers.img2dataset.WebDatasetSampleWriter(
            shard, str(tmp_path), True, 5, schema, "jpg"
        )
        for row in rng.permutation(rows).tolist():  # Downloads end in any order.
            failed = rng.random() < failing
            meta = {
                "caption": f"picture {row} of shard {shard}",
                "url": f"{shard}/{row}.jpg",
                "key": f"{shard:05}{row:04}",
                "status": "failed_to_download" if failed else "success",
                "error_message": "timed out" if failed else None,
                "similarity": rng.random(),
                "width": None if failed else picture(row).width,
            }
            writer.write(None if failed else jpeg(row), meta["key"], meta["caption"], meta)
            kept += [] if failed else [meta]
        writer.close()
        (tmp_path / f"{shard:05}_stats.json").write_text(json.dumps({"count": rows}))

    records = open_records(tmp_path)
    assert_as_webdataset(makers, records, tmp_path, len(kept))
    for name in ("similarity", "width", "caption"):
        assert records.column(name).tolist() == [meta[name] for meta in kept]
    good = records.select(records.column("similarity") > 0.3)
    expected = [meta for meta in kept if meta["similarity"] > 0.3]
    assert [json.loads(item["json"]) for item in read_both_ways(good)[1]] == expected
    assert good.column("similarity").tolist() == [meta["similarity"] for meta in expected]


@pytest.mark.parametrize("format", ["gnu", "ustar", "posix"])
def test_gnu_tar(makers, open_records, tmp_path, format):
    def pack(name, *arguments):
        options = [f"--format={format}", "--sort=name", f"--file={shards / name}"]
        subprocess.run(["tar", "--create", *options, *arguments], cwd=files, check=True)

    # ustar cuts a long path in two at a slash, and has no room for a long base name.
    keys = ["plain", "v1.2/a", "v1.2/deep.er/a", "naïve/猫 と犬", f"{'d' * 90}/{'e' * 60}"]
    keys += ["f" * 94, "g" * 95] + ([] if format == "ustar" else ["h" * 200, "é" * 110])
    files, shards = tmp_path / "files", tmp_path / "shards"
    for number, key in enumerate(keys):
        (files / key).parent.mkdir(parents=True, exist_ok=True)
        fields = {"JPG": jpeg(number), "a.b": bytes(512), "txt": key.encode(), "none": b""}
        for field, content in fields.items():
            (files / f"{key}.{field}").write_bytes(content)
    (files / "README").write_text("It has no dot, so it belongs to no record.")
    (files / "link.txt").symlink_to("plain.txt")
    shards.mkdir()
    pack("0.tar", ".")
    # webdataset would silently leave the link out.
    with pytest.raises(ValueError, match=r"is a link.* --dereference and --hard-dereference"):
        shardeck.Records(shards)
    for name, members in (("0.tar", ["."]), ("1.tar", sorted(os.listdir(files)))):
        pack(name, "--dereference", "--hard-dereference", *members)
    assert_as_webdataset(makers, open_records(shards), shards, 2 * (len(keys) + 1))


NUMBERS = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NUMBERS += ["float16", "float32", "float64"]
# These stay bytes, or lists of bytes. Each has the encoding of one such value.
UNDECODED = {name: name for name in ("pil", "jpeg", "png", "pkl")}
UNDECODED_LISTS = {f"list[{name}]": name for name in ("pil", "jpeg", "png")}
UNDECODED_LISTS |= {"jpeg_array": "jpeg", "jpegarray": "jpeg"}


def row_of_every_encoding(number):
    """Each column is named after its encoding."""
    pictures = [picture(number + at) for at in range(number % 3)]
    row = {name: np.dtype(name).type(number - 9 * name.startswith(("i", "f"))) for name in NUMBERS}
    row |= {f"ndarray:{name}": np.arange(1 + number, dtype=name) for name in NUMBERS}
    row |= {name: picture(number) for name in ("pil", "jpeg", "png")}
    row |= {f"list[{name}]": pictures for name in ("pil", "jpeg", "png")}
    row |= {
        name: [jpeg(at) for at in range(1 + number % 3)] for name in ("jpeg_array", "jpegarray")
    }
    return row | {
        "bytes": bytes(range(number)),
        "str": "猫" * number,
        "int": -(2**40) * number,
        "ndarray": np.ones((2, 1 + 20 * number), NUMBERS[number % len(NUMBERS)]),
        "ndarray:float32:2,3": np.full((2, 3), number, np.float32),
        "str_int": 10**30 + number,
        "str_float": number / 7,
        "str_decimal": Decimal(number) / 7,
        "pkl": {number, "a set"},
        "json": {"number": number, "list": [None, 0.5, "é"]},
    }


def write_mds(makers, folder, rows, **options):
    columns = {name: name for name in rows[0]}
    with makers.mds.MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for row in rows:
            writer.write(row)


def comparable(value):
    if isinstance(value, list):
        return list(map(comparable, value))
    if isinstance(value, Image.Image):
        return value.mode, value.size, value.tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist()
    return type(value), value


def assert_as_mosaic(makers, records, folder, count):
    theirs, decode = makers.mds_local.LocalDataset(str(folder)), makers.mds_encodings.mds_decode
    encodings = dict(
        zip(theirs.shards[0].column_names, theirs.shards[0].column_encodings, strict=True)
    )
    keys = [
        f"{Path(shard.raw_data.basename).stem}/{at}"
        for shard in theirs.shards
        for at in range(shard.samples)
    ]

    def finished(name, value):
        if kind := UNDECODED_LISTS.get(encodings[name]):
            assert all(type(each) is bytes for each in value)
            return [decode(kind, each) for each in value]
        if kind := UNDECODED.get(encodings[name]):
            assert type(value) is bytes
            return decode(kind, value)
        return value

    assert len(theirs) == count
    assert len(theirs.shards) > 2
    expected = [
        {name: comparable(each) for name, each in theirs[at].items()} for at in range(count)
    ]
    for items in read_both_ways(records):
        assert [item.pop("__key__") for item in items] == keys
        assert expected == [
            {name: comparable(finished(name, value)) for name, value in item.items()}
            for item in items
        ]


def test_mosaics_writer_with_every_encoding(makers, open_records, tmp_path):
    rows = list(map(row_of_every_encoding, range(30)))
    assert {name.split(":")[0] for name in rows[0]} == makers.mds_encodings.get_mds_encodings()
    write_mds(makers, tmp_path, rows, size_limit=60_000, hashes=["sha1"])
    assert_as_mosaic(makers, open_records(tmp_path), tmp_path, 30)


def test_mosaics_merged_index_of_subfolders(makers, open_records, tmp_path):
    for name, numbers in (("b", range(50)), ("a.1", range(50, 51)), ("c", range(51, 90))):
        rows = [{"int": number, "jpeg": picture(number)} for number in numbers]
        write_mds(makers, tmp_path / name, rows, size_limit=12_000)
    makers.mds_util.merge_index(str(tmp_path), keep_local=True)
    assert_as_mosaic(makers, records := open_records(tmp_path), tmp_path, 90)
    assert len(set(map(records.origin, range(90)))) == 90


@pytest.mark.parametrize("compression", ["zstd:7", "gz", "bz2", "br", "snappy"])
def test_compressed_shards_open_once_unpacked(makers, open_records, tmp_path, compression):
    def unpack(packed):
        if compression in ("br", "snappy"):  # Few machines have a program for these.
            content = makers.mds_compression.decompress(compression, packed.read_bytes())
            packed.with_suffix("").write_bytes(content)
            return
        with pytest.raises(ValueError, match=f"{packed.name} is compressed") as refusal:
            shardeck.Records(tmp_path)
        command = str(refusal.value).partition("as with ")[2]
        # The environment that `make hosts` makes for Megatron has zstd and bunzip2.
        path = os.pathsep.join([os.environ["PATH"], str(ROOT / "build/pretraining/bin")])
        subprocess.run(shlex.split(command), env={"PATH": path}, check=True)

    rows = [{"int": number, "jpeg": picture(number)} for number in range(40)]
    write_mds(makers, tmp_path, rows, size_limit=9000, compression=compression)
    with pytest.raises(ValueError, match=r"shard\.00000\.mds\.\w+ is compressed.*unpack each"):
        open_records(tmp_path)
    for packed in sorted(tmp_path.glob("*.mds.*")):
        unpack(packed)
    assert_as_mosaic(makers, open_records(tmp_path), tmp_path, 40)


def test_mosaic_reads_the_shards_that_the_clip_example_writes(makers, tmp_path):
    runpy.run_path(str(ROOT / "examples/clip_data.py"))["write"](tmp_path)
    assert_as_mosaic(makers, shardeck.Records(tmp_path / "mds"), tmp_path / "mds", 597)
