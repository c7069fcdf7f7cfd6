"""`torch.distributed.checkpoint`, which saves a key that several ranks hold from any one."""

from shardeck._base.checks import warn
from shardeck._hosts.stack import callers
from shardeck._run.host import Hosted, layout_of, reader_of


def warn_if_saved_unread(hosted: Hosted) -> None:
    reader = reader_of(hosted)
    if reader.recent or not any(callers("torch.distributed.checkpoint.state_dict_saver")):
        return
    if reader.stream.topology.has_peers(layout_of(hosted).replicas):
        warn(
            "this process has read no batch, and the checkpoint may take its position for that of "
            "the peers that have: put the loader in the saved dict only on processes that read it"
        )
