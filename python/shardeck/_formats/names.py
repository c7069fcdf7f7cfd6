"""What a file's name says that it is. Nothing here looks at a file system."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase

from shardeck._files import in_order
from shardeck._formats import loss_masks
from shardeck._formats.files import TABLE

_TOKEN_SUFFIXES = sorted({format.suffix for format in TABLE.values()} - {""})
FORMAT_OF_INDEX = {each.index_suffix: name for name, each in TABLE.items() if each.index_suffix}
_INDEXES = {index: TABLE[name].suffix for index, name in FORMAT_OF_INDEX.items()}
_OTHER_HALF = _INDEXES | {suffix: index for index, suffix in _INDEXES.items()}
# Each suffix that marks part of a corpus, and the suffix of the file that holds its tokens.
_SUFFIXES = {own + end: own for own in _TOKEN_SUFFIXES for end in ("", loss_masks.SUFFIX)}
_SUFFIXES |= _INDEXES | {".ds.metadata": ".ds"}
# The sample orders that Megatron, GPT-NeoX and NeMo save beside their data.
_CACHE = re.compile(
    r"(_indexmap_[^/\\]*|-(document|sample|shuffle|dataset|dataset_sample)_index"
    r"|[0-9a-f]{32}(_doc_idx|_sample_idx|_shuffle_idx|_index|_sample_index))\.npy$"
    r"|\.idx\.(npy|info)$"
)
_NEARLY = re.compile(r"(.+)(\.(?:bin|idx|ds|npy))(\..+)?", re.IGNORECASE)
_DRAFT = re.compile(r"\.[0-9a-f]{32}$")
_PIECE = re.compile(r"(.+)-[0-9]+-of-[0-9]+\.bin")
MANIFEST = ".corpus"
RECORDS = ".records"
#: A table of ends has its manifest's name, a digest, and then this.
TABLE_OF_ENDS = ".table"
#: A selection's table has its manifest's name and then this.
SELECTION = ".selection"
_MANIFEST_OR_DRAFT = re.compile(r"\.(corpus|selection|table)(\.[0-9a-f]{32}\.tmp)?$")


def wanted_suffixes(format: str | None) -> list[str]:
    return [TABLE[format].suffix] if format and TABLE[format].suffix else _TOKEN_SUFFIXES


def known_suffix(path: str) -> str:
    for suffix in _SUFFIXES:
        if path.endswith(suffix):
            return suffix
    return ""


def chosen(paths: list[str], format: str | None) -> list[str]:
    """The files of tokens, with their indexes and the like."""
    wanted = wanted_suffixes(format)
    found = [path for path in paths if _SUFFIXES.get(known_suffix(path)) in wanted]
    return without_caches(found) if format is None else found


def token_file(path: str) -> str:
    """The file that holds the tokens, given itself, its index or another file of its set."""
    suffix = known_suffix(path)
    return path.removesuffix(suffix) + _SUFFIXES.get(suffix, "")


def check_once(paths: Sequence[str]) -> None:
    named = set()
    for path in paths if len(set(paths)) < len(paths) else ():
        if path in named:
            raise ValueError(f"{path} is named twice, so it would be read twice a lap")
        named.add(path)


def without_manifests(paths: list[str]) -> list[str]:
    return [path for path in paths if not _MANIFEST_OR_DRAFT.search(path)]


def without_caches(paths: list[str]) -> list[str]:
    if not any(path.endswith(".idx") for path in paths):
        return paths
    return [path for path in paths if not (path.endswith(".npy") and _CACHE.search(path))]


def totals(paths: Sequence[str]) -> dict[str, list[str]]:
    """Each NAME.ds.metadata in which datatrove's merger sums up 000_NAME.ds and the rest."""
    listed = set(paths)
    merged: dict[str, list[str]] = {}
    for path in paths:
        if path.endswith(".ds"):
            folder, name = os.path.split(path)
            number, _, rest = name.partition("_")
            if number.isdigit() and (whole := os.path.join(folder, rest)) not in listed:
                merged.setdefault(f"{whole}.metadata", []).append(path)
    return {total: files for total, files in merged.items() if total in listed}


def cut_up(paths: Iterable[str]) -> set[str]:
    """Each NAME.bin that was cut into NAME-00000-of-00020.bin and so on, as Pythia's Pile was."""
    return {f"{piece[1]}.bin" for piece in map(_PIECE.fullmatch, paths) if piece}


def near_misses(paths: Collection[str], selector: str, format: str | None) -> list[str]:
    """Those that would be taken but for their case, or for an ending such as .gz or .part.

    `selector` is the glob for a base name. A checksum or an archive beside its file is no loss.
    """
    listed, missed = set(paths), []
    for path in paths:
        if known_suffix(path) or _CACHE.search(path):
            continue
        folder, name = os.path.split(path)
        if name.startswith(".") or not (nearly := _NEARLY.fullmatch(name)):
            continue
        # What a killed `Corpus.write` has left is no loss beside the files that it was to replace.
        meant = _DRAFT.sub("", nearly[1]) + nearly[2].lower()
        selected = fnmatchcase(meant, selector) or fnmatchcase(name, selector)
        # aria2 gives a file its name and its full size before it has downloaded it.
        arrived = os.path.join(folder, meant) in listed and nearly[3] not in (None, ".aria2")
        if selected and chosen([meant], format) and not arrived:
            missed.append(path)
    return in_order(missed)


def halves(paths: Collection[str], selector: str) -> list[str]:
    """Indexes with no tokens, and tokens with no index, where the glob asks for what is missing."""
    listed, found = set(paths) | cut_up(paths), []
    for path in paths:
        suffix = known_suffix(path)
        other = path.removesuffix(suffix) + _OTHER_HALF.get(suffix, suffix)
        if other in listed or fnmatchcase(os.path.basename(path), selector):
            continue
        if fnmatchcase(os.path.basename(other), selector):
            found.append(path)
    return in_order(found)
