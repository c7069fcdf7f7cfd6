import torch.distributed as dist

from support.streams import by_step, flatten


def world():
    return dist.get_world_size()


def everyone(value):
    values = [None] * world()
    dist.all_gather_object(values, value)
    return values


def error_of(source):
    """Why its first batch is refused on this rank, or None."""
    try:
        next(iter(source))
    except ValueError as error:
        return str(error)
    return None


def steps_of(batches):
    """This rank's batches joined with the others', a sorted list a step. Counts must be equal."""
    shares = everyone([list(map(int, batch)) for batch in batches])
    assert len(set(map(len, shares))) == 1, shares
    return by_step(shares)


def assert_stream(steps, order, global_batch):
    """The steps are `order` in global batches, with padding only in the last."""
    assert len(steps) == -(-len(order) // global_batch), (steps, order)
    padding = len(flatten(steps)) - len(order)
    assert 0 <= padding < global_batch
    for step, start in zip(steps, range(0, len(order), global_batch), strict=True):
        real, left = order[start : start + global_batch], list(step)
        for index in real:
            left.remove(index)
        assert not left or start + global_batch > len(order), (steps, order)
