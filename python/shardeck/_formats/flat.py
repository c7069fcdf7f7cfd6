"""Bare tokens, with no header and no index."""

from shardeck._formats import foreign, megatron
from shardeck._formats.parts import Part, TokenFile


def read(file: TokenFile) -> Part:
    path, data, dtype = file.path, file.data, file.dtype
    width = None if dtype is None else dtype.itemsize
    kind = foreign.identify(data, width)
    # A corpus of bytes may start with a web page.
    if kind == foreign.POINTER or (kind == foreign.WEB_PAGE and width != 1):
        raise ValueError(f"{path} is not a token file: it is {kind}")
    if file.format is None and (kind or not path.endswith((".bin", ".npy"))):
        raise ValueError(
            f"{path} is not a token file: {f'it is {kind}' if kind else 'its format is unknown'}. "
            'If it really is bare tokens, pass format="flat" and dtype'
        )
    if dtype is None:
        index = f", nor an index {megatron.index_path(path)}" if path.endswith(".bin") else ""
        raise ValueError(
            f"{path} has no header{index}, so its token size cannot be known. If it is bare "
            "tokens, pass dtype, such as 'uint16' or 'uint32'"
        )
    if data.size % dtype.itemsize:
        is_mask = max(data.head[:1024]) <= 1
        hint = ". Leave a mask out with a glob, and pass it as loss_masks" * is_mask
        raise ValueError(f"{path} is truncated or is not {dtype}: it has {data.size:,} bytes{hint}")
    return Part(path, "flat", dtype.name, data.size // dtype.itemsize)
