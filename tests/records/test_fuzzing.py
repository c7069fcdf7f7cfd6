"""Whatever a shard holds, it gives records or a ValueError that names it."""

import random
import tarfile

import pytest
from support.shards import mds_shard, members_of, record, write_tar

from shardeck import Records

ENCODINGS = {
    "ndarray": b"\x10\x04\x02\1\0\2\0",
    "ndarray:uint8:2": b"\1\2",
    "json": b'{"a": [1]}',
    "list[png]": b"\0\0\0\0\1\0\0\0\2\0\0\0ab",
    "str_decimal": b"1.5",
}


def spoilt(rng, whole, is_tar, may_cut):
    data = bytearray(whole)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(whole.rstrip(b"\0")))
        if is_tar and rng.random() < 0.7:  # a size, a type, or the start of a name or an attribute
            at = at // 512 * 512 + rng.choice([0, 1, 3, 124, 125, 133, 134, 156])
        data[at] = rng.choice([0, 0x80, 0xFF, rng.randrange(256), *b"0179xLKSg5./"])
        block = at // 512 * 512
        if is_tar and data[block + 257 : block + 262] == b"ustar":  # so that it gets further
            data[block + 148 : block + 156] = b" " * 8
            data[block + 148 : block + 155] = b"%06o\0" % sum(data[block : block + 512])
    return bytes(data[: rng.randrange(len(data))] if may_cut and rng.random() < 0.05 else data)


@pytest.mark.parametrize("kind", ["pax", "gnu", "mds"])
@pytest.mark.parametrize("is_indexed_first", [False, True])
def test_damage(tmp_path, kind, is_indexed_first):
    path, rng = tmp_path / ("a.mds" if kind == "mds" else "a.tar"), random.Random(kind)
    if kind == "mds":
        columns = [(name, name, 2 if ":" in name else None) for name in ENCODINGS]
        path.write_bytes(mds_shard(columns, [list(ENCODINGS.values())] * 20))
    else:
        members = [("long" * 30 + name, data) for name, data in members_of(map(record, range(4)))]
        write_tar(path, members, tarfile.PAX_FORMAT if kind == "pax" else tarfile.GNU_FORMAT)
    whole, opened, outcomes = path.read_bytes(), Records(path), set()
    assert len(list(opened)) == len(opened)
    for _ in range(1000):
        path.write_bytes(spoilt(rng, whole, kind != "mds", may_cut=not is_indexed_first))
        try:
            records = opened if is_indexed_first else Records(path)
            records.__getitems__(range(len(records)))
            outcomes.add("read")
        except ValueError as error:
            outcomes.add("refused" if str(path) in str(error) else str(error))
    assert outcomes == {"read", "refused"}
