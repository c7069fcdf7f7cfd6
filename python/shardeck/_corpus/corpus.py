"""The public face of a corpus."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardeck._base import checks
from shardeck._corpus import manifest, sampling, selection, splits
from shardeck._corpus.contents import Contents, lacks_targets
from shardeck._corpus.opening import open_files
from shardeck._files import Settings, absolute, urls
from shardeck._formats import NO_TARGET, ArrowColumn, megatron_writer

_Path: TypeAlias = str | os.PathLike[str]


class Corpus:
    """Documents of tokens, read where they lie: on a disk, on a mount or in a bucket.

    A folder or a glob must be one whole set of numbered files. A list of files is taken as meant.
    It pickles as its list of files, with no secret, and unpickles with no I/O.

    Args:
        paths: A file, a Megatron prefix, a folder, a glob, a manifest, or a list of those. Each may
            be a URL: s3://, gs://, az:// or http(s)://.
        format: "megatron", "datatrove", "llm.c", "npy" or "flat". By default it is detected.
        dtype: The token type. Bare tokens need it; other files are checked against it.
        eos: A token that ends each document, for files with no document index.
        bos: A token that starts each document, likewise.
        mmap: False reads by ranges, which suits a network mount, and a URL implies it. True maps
            every file. By default, a local disk's files are mapped up to a budget.
        storage_options: A store's endpoint, profile or keys, and `retry_seconds`.
        cache: A local folder that keeps the blocks of indexes that are read by ranges.
        loss_masks: Files with a byte a token, which is 0 if the token is not to be a target. Name
            one for each token file, as for `paths`. By default, a file's mask is its `.loss` file.
    """

    def __init__(
        self,
        paths: _Path | Iterable[_Path],
        *,
        format: str | None = None,
        dtype: Any = None,
        eos: int | None = None,
        bos: int | None = None,
        mmap: bool | None = None,
        storage_options: Mapping[str, Any] | None = None,
        cache: _Path | None = None,
        loss_masks: _Path | Iterable[_Path] | None = None,
    ) -> None:
        given: object = paths
        if not isinstance(given, Contents):  # which `from_arrow`, `split` and `select` pass
            settings = Settings.checked(mmap, storage_options, cache)
            given = open_files(paths, format, dtype, eos, bos, settings, loss_masks=loss_masks)
        self._contents: Contents = given

    @classmethod
    def from_arrow(cls, column: Any, loss_masks: Any = None) -> "Corpus":
        """The rows of an Arrow list column or of a `datasets.Dataset`'s column, without a copy.

        `loss_masks` is another such column, with 0 for each token that is not to be a target.
        """
        contents = Contents(ArrowColumn(column, loss_masks))
        if loss_masks is not None and lacks_targets(contents, range(len(contents.parts))):
            raise ValueError(f"loss_masks start with nothing but 0. {NO_TARGET}")
        return corpus_of(contents)

    @classmethod
    def write(
        cls,
        prefix: _Path,
        documents: Iterable[Any],
        dtype: Any,
        loss_masks: Iterable[Any] | None = None,
    ) -> "Corpus":
        """Streams documents into Megatron's `prefix.bin` and `prefix.idx`, and opens them.

        `loss_masks` has a mask for each document, with 0 for a token that is not to be a target.
        They go into `prefix.bin.loss`. Either argument may be an Arrow list column, or yield such
        columns. A `Corpus` brings its own masks. The files take their names when all are whole.
        """
        path = urls.typed("prefix", prefix, "a path")
        if urls.looks_like_url(path):
            raise ValueError(
                f"prefix must be on a mounted file system, got {path!r}: write to a local folder, "
                "and upload its files"
            )
        if os.path.basename(path) in ("", ".", "..") or path.endswith((".bin", ".idx")):
            raise ValueError(f"prefix must be a file's path without .bin or .idx, got {path!r}")
        source = contents_of(documents) if isinstance(documents, Corpus) else None
        if loss_masks is None and source and source.opening.has_loss_masks:
            loss_masks = _masks_of(source)
        megatron_writer.write(absolute(path), documents, dtype, loss_masks)
        return cls(f"{path}.idx")

    def save(self, path: _Path) -> None:
        """Writes a manifest, such as "web.corpus", from which `Corpus` opens with one read.

        Files under the manifest's folder get relative paths, so that the folder may be copied.
        A selection's table goes beside it, with ".selection" added to its name.
        """
        manifest.write(manifest.target(path), self._contents)

    @property
    def num_tokens(self) -> int:
        """The tokens in all documents."""
        return self._contents.core.tokens

    def lengths(self) -> NDArray[np.int64]:
        """Each document's number of tokens. It reads the whole index, and no token."""
        return selection.lengths_of(self._contents.core).view(np.int64)

    def origin(self, document: int) -> tuple[str, int]:
        """The path of the file that holds a document's tokens, and the document's number there."""
        return self._contents.origin(checks.subscript("document", document, len(self)))

    def select(self, documents: Any) -> "Corpus":
        """A corpus of some of these documents, which copies no token and takes 16 bytes for each.

        `documents` is a mask with a boolean for each document, or else numbers, which may come in
        any order and may repeat.
        """
        return corpus_of(self._contents.select(documents))

    def sample(self, tokens: int, seed: int = 0) -> "Corpus":
        """A selection of random documents, with as nearly `tokens` tokens as fit, and no more.

        Of files with no document index, it takes one stretch of each.
        """
        tokens = checks.integer("tokens", tokens, 1, self.num_tokens)
        return corpus_of(sampling.sample(self._contents, tokens, checks.seed(seed) % 2**64))

    def split(
        self, shares: str | Sequence[float], *, by: Literal["file"] | None = None
    ) -> list["Corpus"]:
        """Contiguous parts in proportion to `shares`, such as "99,1", cut where Megatron cuts.

        It counts documents, or tokens if the files have no document index. With `by="file"`, each
        file's own rows are cut in those proportions, so a document is in the same part whatever
        has been selected, and whatever files are appended.
        """
        return list(map(corpus_of, splits.split(self._contents, shares, by)))

    def __len__(self) -> int:
        return self._contents.core.documents

    def __getitem__(self, document: int) -> NDArray[Any]:
        return self._contents.document(checks.subscript("document", document, len(self)))

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return map(self._contents.document, range(len(self)))

    def __repr__(self) -> str:
        return f"<Corpus of {len(self):,} documents, {self.num_tokens:,} tokens: {self._contents}>"


def corpus_of(contents: Any) -> Corpus:
    return Corpus(contents)


def contents_of(corpus: Any) -> Contents:
    if not isinstance(corpus, Corpus):
        raise TypeError(f"corpus must be a shardeck.Corpus, got {checks.show(corpus)}")
    return corpus._contents  # noqa: SLF001 (the one door to its internals)


def _masks_of(contents: Contents) -> Iterator[Any]:
    """Each document's."""
    for part, start, stop in map(contents.core.locate, range(contents.core.documents)):
        if not contents.opening.is_in_memory and contents.parts[part].loss_checksum is None:
            yield np.ones(stop - start, bool)
        else:
            values = contents.core.read(part, start, stop, True)
            # A column's values may be wider than a byte.
            yield values.reshape(stop - start, -1 if stop > start else 0).any(axis=1)
