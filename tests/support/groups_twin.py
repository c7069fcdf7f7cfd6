"""Grouped batches in plain Python, written from docs/orders.md."""

from support.twin import absorb, key


def grouped_batches(order, groups, sizes, seed, epoch, *, shuffled=True, drop_last=False):
    size_of = sizes.get if isinstance(sizes, dict) else lambda label: sizes
    largest = max(sizes.values()) if isinstance(sizes, dict) else sizes
    length = min(max(4096 * largest, 2**14), 2**23)
    for window, start in enumerate(range(0, len(order), length)):
        members, placed = {}, {}
        for position in range(start, min(start + length, len(order))):
            members.setdefault(groups[order[position]], []).append(position)
        for number, (label, positions) in enumerate(members.items()):
            k, size = key(12, seed, epoch, window, number), size_of(label)
            lengths = [size] * (len(positions) // size)
            if left_over := len(positions) % size:
                lengths.insert(
                    k * (len(lengths) + 1) >> 64 if shuffled else len(lengths), left_over
                )
            for at, rows in enumerate(lengths):
                batch = positions[:rows]
                del positions[:rows]
                if rows == size or not drop_last:
                    placed[batch[absorb(k, at) * rows >> 64 if shuffled else 0]] = batch
        yield from ([order[position] for position in placed[at]] for at in sorted(placed))
