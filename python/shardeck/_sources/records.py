"""Records as a source: reading their bytes, and making each a dict."""

import os
from functools import cached_property
from typing import Any

import numpy as np

from shardeck import _core
from shardeck._base import costs, show
from shardeck._corpus import Contents, stretches_of
from shardeck._files import urls
from shardeck._formats import mds_values
from shardeck._sources.draws import Draws
from shardeck._sources.source import KEY, BadItem, Source, Ticket
from shardeck._state import Stretch


class RecordSource(Source):
    is_pure = True
    varies_by_lap = False

    def __init__(self, contents: Contents, fields: list[str] | None) -> None:
        self.contents, self.fields = contents, fields
        self._layouts = contents.parts.by_name["layout"]
        for layout in filter(None, set(self._layouts)) if fields else ():
            has = [name for name, _, _ in layout]
            for field in (field for field in fields or () if field not in has):
                shard = contents.parts.paths[self._layouts.index(layout)]
                raise ValueError(f"fields has {field!r}, but {shard} has only {', '.join(has)}")

    def __len__(self) -> int:
        return self.contents.core.documents

    @property
    def reads_by_ranges(self) -> bool:
        return self.contents.opening.reads_by_ranges

    def describe(self) -> dict[str, Any]:
        return {"fingerprint": self.contents.fingerprint}

    def stretches(self) -> list[Stretch]:
        return super().stretches() + stretches_of(self.contents)

    @cached_property
    def _reader(self) -> _core.Records:
        return self._reader_of(self.fields)

    @cached_property
    def _whole_reader(self) -> _core.Records:
        return self._reader if self.fields is None else self._reader_of(None)

    def _reader_of(self, fields: list[str] | None) -> _core.Records:
        numbers = {layout: at for at, layout in enumerate(set(self._layouts) - {None})}
        columns = [[(name, size) for name, _, size in layout] for layout in numbers]
        return _core.Records(
            self.contents.core, columns, list(map(numbers.get, self._layouts)), fields
        )

    @cached_property
    def _decoders(self) -> dict[int, list[tuple[str, mds_values.Decode]]]:
        """By the id of a layout, which is quicker to look up than the layout."""
        found = {}
        for key, layout in {id(each): each for each in self._layouts if each}.items():
            kept = (column for column in layout if self.fields is None or column[0] in self.fields)
            decoders = ((name, mds_values.decoder(encoding)) for name, encoding, _ in kept)
            found[key] = [(name, decode) for name, decode in decoders if decode]
        return found

    def will_need(self, draws: Draws) -> list[Ticket]:
        return [self._reader.will_need(draws.indices, draws.counts)] if self.reads_by_ranges else []

    def fetch(self, draws: Draws) -> list[Any]:
        read = self._reader.read(draws.indices, draws.counts)
        if self._layouts[0] is not None:
            return [self._decoded(*each) for each in read]
        items = [item for _, _, item in read]
        if self.fields is not None:
            for slot in (slot for slot, item in enumerate(items) if len(item) <= len(self.fields)):
                index = int(draws.indices[slot])
                lacked = next(field for field in self.fields if field not in items[slot])
                has = ", ".join(list(self._whole(index))[1:])
                raise BadItem(f"{self.name_of(index)} has no field {lacked!r}, only {has}")
        return items

    def _decoded(self, shard: int, row: int, item: dict[str, Any]) -> dict[str, Any]:
        path = self.contents.parts.paths[shard]
        for name, decode in self._decoders.get(id(self._layouts[shard]), ()):
            try:
                item[name] = decode(item[name])
            except mds_values.FAULTS as error:
                cause = f"its column {name!r} cannot be decoded: {error!r:.200}"
                raise BadItem(f"record {row} of {path} is damaged: {cause}") from None
        if item[KEY] is None:
            item[KEY] = f"{os.path.basename(path).removesuffix('.mds')}/{row}"
        return item

    def _whole(self, index: int) -> dict[str, Any]:
        return self._whole_reader.read(np.array([index], np.int64), None)[0][2]

    def name_of(self, index: int) -> str:
        path, row = self.contents.origin(index)
        if self._layouts[0] is not None:
            return f"record {row} of {path}"
        return f"the record {self._whole(index)[KEY]!r} of {path}"

    def cost_of_shuffle(self) -> str | None:
        opening, dollars = self.contents.opening, costs.of_requests(len(self))
        if opening.has_told_cost or not (dollars and urls.is_url(opening.parts.paths[0])):
            return None
        opening.has_told_cost = True
        return (
            f"a full shuffle of {self.contents} takes a request for each record: {len(self):,} a "
            f"lap, or ${dollars:,.2f} at S3's price. If the shards were shuffled when written, "
            "give the sampler chunk=16, which reads 16 neighbours in a request"
        )


def checked_fields(fields: Any) -> list[str] | None:
    is_list = isinstance(fields, list | tuple) and all(isinstance(each, str) for each in fields)
    if fields is not None and not is_list:
        raise TypeError(
            f'fields must be a list of names such as ["jpg", "txt"], got {show(fields)}'
        )
    return None if fields is None else [each for each in dict.fromkeys(fields) if each != KEY]
