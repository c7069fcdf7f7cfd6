"""`torch.distributed.checkpoint`, which saves a key that several ranks hold from any one."""

from shardeck._implicit.stack import callers


def is_saving() -> bool:
    return any(callers("torch.distributed.checkpoint.state_dict_saver"))
