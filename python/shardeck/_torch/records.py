"""The public face of shards of records."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from shardeck._base import checks
from shardeck._corpus import Contents, manifest, splits
from shardeck._files import Settings
from shardeck._records import column_of, open_shards
from shardeck._sources import RecordSource, checked_fields
from shardeck._torch.datasets import SourceDataset

_Path: TypeAlias = str | os.PathLike[str]


class Records(SourceDataset):
    """Images, audio or video in WebDataset's tar shards or Mosaic's MDS shards, read in place.

    An item is a dict of a record's fields, with its key under `"__key__"`. A tar's fields are
    bytes. So are MDS's images and pickles, while its numbers, text, JSON and arrays are decoded.

    Args:
        paths: A shard, a folder, a glob, a pattern such as "{000..127}.tar", a manifest, or a list
            of those. Each may be a URL. Tar shards in a bucket, or over 4 GiB of them, need the
            manifest that `shardeck index` makes.
        fields: The fields to keep. A record that lacks one is an error.
        storage_options: A store's endpoint, profile or keys, and `retry_seconds`.
        cache: A local folder that keeps the blocks of a manifest's table that have been read.
        mmap: False reads by ranges, side by side and ahead of the loop, which suits a network
            mount, and a URL implies it. True maps every shard.
    """

    _shardeck_source: RecordSource

    def __init__(
        self,
        paths: _Path | Iterable[_Path],
        fields: Sequence[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: _Path | None = None,
        *,
        mmap: bool | None = None,
    ) -> None:
        kept, given = checked_fields(fields), paths
        if isinstance(given, Contents):  # which `split` and `select` pass
            contents = given
        else:
            contents = open_shards(paths, Settings.checked(mmap, storage_options, cache))
        super().__init__(RecordSource(contents, kept))

    @property
    def _contents(self) -> Contents:
        return self._shardeck_source.contents

    def _holding(self, contents: Any) -> "Records":
        return Records(contents, self._shardeck_source.fields)

    def split(
        self, shares: str | Sequence[float], *, by: Literal["file"] | None = None
    ) -> list["Records"]:
        """Contiguous parts in proportion to `shares`, such as "99,1".

        With `by="file"`, each shard is cut in those proportions, so a record is in the same part
        whatever has been selected, and whatever shards are appended.
        """
        return list(map(self._holding, splits.split(self._contents, shares, by)))

    def select(self, records: Any) -> "Records":
        """Some of these records, by a mask or by their numbers. It takes 16 bytes for each."""
        return self._holding(self._contents.select(records))

    def column(self, name: str) -> NDArray[Any]:
        """A value for each record, from the .parquet file that img2dataset put by its shard."""
        return column_of(self._contents, name)

    def origin(self, record: int) -> tuple[str, int]:
        """The path of the shard that holds a record, and the record's number there."""
        return self._contents.origin(checks.subscript("record", record, len(self)))

    def save(self, path: _Path) -> None:
        """Writes a manifest, such as "good.records", from which `Records` opens with one read.

        Its tables go beside it, under names that start with its own. Shards under its folder get
        relative paths, so that the folder may be copied.
        """
        manifest.write(manifest.target(path, holds_records=True), self._contents)

    def __repr__(self) -> str:
        return f"<{len(self._shardeck_source):,} Records: {self._contents}>"
