"""Each way to batch an order, and the plan that it makes of one rank's share."""

from shardeck._plans.balanced import Balanced
from shardeck._plans.base import Batching, Layout, Plan, tail_of
from shardeck._plans.batch_schedule import BatchSchedule
from shardeck._plans.costs import Costs, Floats, GivenCosts
from shardeck._plans.fixed import Fixed, FixedPlan, Single, WholeBatches
from shardeck._plans.groups import GroupedBatches
from shardeck._plans.scheduled import Scheduled, ScheduledPlan, Update
from shardeck._plans.tokens import TokenBatches
