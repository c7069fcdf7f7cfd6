"""All that looks up the call stack, and the hosts that it finds there.

Frameworks offer no way to say "this is already sharded", and tell a sampler neither their topology
nor their progress. Nothing here imports a framework.
"""

from shardeck._implicit.accelerate.lookups import uses_ulysses
from shardeck._implicit.accelerate.plain import note_type_check
from shardeck._implicit.find import find_host, hosted_in
from shardeck._implicit.host import Host, Hosted, check_accumulation, dealer_of, host_of, layout_of
from shardeck._implicit.lightning.host import unwrap_batches
from shardeck._implicit.stack import call_site, calling_instance, version_of
from shardeck._implicit.torch_callers import (
    consumer_of,
    dataset_being_loaded,
    is_measuring_to_shuffle,
    is_under_a_subset,
)
from shardeck._implicit.transformers.model import ACCEPT, Model, has_documents
from shardeck._implicit.transformers.stock import check_stock_trainer
