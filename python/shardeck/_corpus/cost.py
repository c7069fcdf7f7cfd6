"""What a request for each document costs over a bucket, which charges for each."""

from shardeck._base import checks
from shardeck._corpus.contents import Contents
from shardeck._files import urls

_DOLLARS_A_REQUEST = 0.0004 / 1000
_IF_CONCATENATED = (
    'If the documents were shuffled when they were written, pass shuffle="cuts", which takes 1 to '
    "about 4 requests a sequence"
)
_OTHERWISE = "If that is too much, copy the files to a disk"


def warn_once(contents: Contents, seq_len: int, *, is_packed: bool) -> None:
    opening, core = contents.opening, contents.core
    if opening.has_told_cost or not (contents.indexed and opening.reads_by_ranges):
        return
    if not (remote := [part for part in contents.parts if urls.is_url(part.path)]):
        return
    opening.has_told_cost = True
    spans = 1 + seq_len * core.documents / core.tokens
    spans *= 1 + opening.has_loss_masks
    requests = spans * core.tokens / seq_len
    dollars, index = requests * _DOLLARS_A_REQUEST, sum(part.index_size for part in remote)
    way, cure = ("packing", _OTHERWISE) if is_packed else ("the default tape", _IF_CONCATENATED)
    if contents.selection:
        way, cure = "reading", _OTHERWISE
    checks.warn(
        f"{way} over {contents} takes a request for each document in a sequence: about "
        f"{spans:.1f} a sequence and {requests:,.0f} a lap, or ${dollars:,.2f} at S3's price. Each "
        f"process also reads up to {index / 1e6:,.0f} MB of index, and reads it again unless it "
        f"fits in 256 MiB or the corpus has a cache. {cure}"
    )
