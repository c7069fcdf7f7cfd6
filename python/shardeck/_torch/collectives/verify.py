"""A check that all ranks are about to read one stream."""

from typing import Any

from shardeck._implicit import dealer_of, hosted_in, layout_of
from shardeck._torch.collectives.reports import Report, agreed_reports, data_fields, report_on
from shardeck._torch.topology import process_groups


def verify(source: Any, *, group: Any = None) -> None:
    """Raises `ValueError` on every rank unless all agree on the order, epoch and position.

    It also raises if some shard has no reader. It is a collective: every process must call it,
    model-parallel peers included, since they must agree too.

    Args:
        source: A sampler, batch sampler or loader.
        group: A ProcessGroup or DeviceMesh to check instead, where not every process loads data.
    """

    def report() -> Report:
        hosted = hosted_in(source)
        dealer = dealer_of(hosted)
        plan, state = dealer.upcoming(layout_of(hosted)), dealer.state_at(dealer.position())
        fields = {"epoch": state["epoch"], "position": state["position"]}
        fields |= {"the next pass's epoch": plan.start.epoch, "its start": plan.start.offset}
        fields |= data_fields(dealer.run)
        return report_on(plan, None, **fields, **plan.batching.agreed_on(thorough=True))

    agreed_reports("verify", report, process_groups(group))
