"""Small shards. `tests/hosts/others` has those that their makers' own writers leave."""

import io
import json
import struct
import tarfile
from itertools import accumulate


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    """A member is a name and its bytes, or a TarInfo."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=format) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
                continue
            info = tarfile.TarInfo(member[0])
            info.size, info.mtime = len(member[1]), 1.5 if format == tarfile.PAX_FORMAT else 1
            archive.addfile(info, io.BytesIO(member[1]))
    return path


def special(name, kind, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


def record(number, size=40):
    image = bytes([number % 251]) * (size + number % 7)
    return {"__key__": f"{number:06}", "jpg": image, "txt": b"%d" % number}


def members_of(records):
    return [
        (f"{each['__key__']}.{name}", each[name]) for each in records for name in list(each)[1:]
    ]


def write_tars(folder, counts, first=0, size=40):
    """It returns their records."""
    records = [record(first + number, size) for number in range(sum(counts))]
    for number, (count, end) in enumerate(zip(counts, accumulate(counts), strict=True)):
        write_tar(folder / f"{number:05}.tar", members_of(records[end - count : end]))
    return records


def mds_shard(columns, rows):
    """A column is a name, an encoding and a size. A row has each one's bytes."""
    names, encodings, sizes = zip(*columns, strict=True)
    settings = {"column_names": names, "column_encodings": encodings, "column_sizes": sizes}
    settings, bodies = json.dumps(settings | {"format": "mds"}).encode(), []
    for row in rows:
        varied = [len(value) for value, size in zip(row, sizes, strict=True) if not size]
        bodies.append(struct.pack(f"<{len(varied)}I", *varied) + b"".join(row))
    offsets = accumulate(map(len, bodies), initial=4 * (len(rows) + 2) + len(settings))
    return struct.pack(f"<{len(rows) + 2}I", len(rows), *offsets) + settings + b"".join(bodies)


def write_mds(folder, counts, first=0, size=40):
    """It returns their records."""
    folder.mkdir(parents=True, exist_ok=True)
    records, listed = [], []
    for number, count in enumerate(counts):
        name = f"shard.{number:05}"
        own = [record(first + len(records) + row, size) for row in range(count)]
        rows = [(each["jpg"], each["txt"]) for each in own]
        shard = mds_shard([("jpg", "jpeg", None), ("txt", "bytes", None)], rows)
        (folder / f"{name}.mds").write_bytes(shard)
        records += [each | {"__key__": f"{name}/{row}"} for row, each in enumerate(own)]
        raw = {"basename": f"{name}.mds", "bytes": len(shard)}
        listed.append({"format": "mds", "samples": count, "raw_data": raw, "zip_data": None})
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": listed}))
    return records


def number_of(item):
    return int(item["txt"])


def numbers_in(loader):
    return [list(map(int, batch["txt"])) for batch in loader]
