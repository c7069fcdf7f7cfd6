"""Which host is calling, and what it has wrapped."""

from typing import Any

from shardeck._hosts import accelerate, lightning, nodes
from shardeck._hosts.lightning_internals import PACKAGES as LIGHTNING
from shardeck._hosts.stack import callers
from shardeck._run.host import Host, Hosted

_NO_HOST = Host()
_PLAIN_PREPARE = accelerate.PlainPrepare()


def find_host() -> Host:
    """The innermost framework on the call stack."""
    if nodes.is_restoring_a_sampler():
        return nodes.SamplerWrapper()
    for frame in callers("accelerate", *LIGHTNING):
        is_accelerate = frame.f_globals["__name__"].startswith("accelerate")
        return _PLAIN_PREPARE if is_accelerate else lightning.calling()
    return _NO_HOST


def unwrap_batches(batch_sampler: Any) -> tuple[Any, Host | None]:
    """The batch sampler inside a host's wrapper, and that host; or else itself and None."""
    inner = lightning.unwrap_prediction_batches(batch_sampler)
    return inner, None if inner is batch_sampler else lightning.Prediction()


def unwrap_hosted(given: Any) -> Hosted | None:
    """Our loader, batch sampler or sampler behind a loader of any make."""
    link = getattr(given, "_dataloader", given)  # Fabric's wrapper
    for _ in range(8):
        if isinstance(link, Hosted):
            return link
        inner = getattr(link, "batch_sampler", None)
        link = getattr(link, "sampler", None) if inner is None else inner
    return None
