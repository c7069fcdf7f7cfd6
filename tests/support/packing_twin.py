"""Both packings in plain Python, written from docs/orders.md. Each gives every row's spans."""

from support import tape_twin
from support.twin import absorb, key, permute


def size(span):
    return span[2] - span[1]


def in_pieces(span, seq_len):
    document, start, stop = span
    return [(document, at, min(at + seq_len, stop)) for at in range(start, stop, seq_len)]


def room(row, seq_len):
    return seq_len - sum(map(size, row))


def fullest_with_room(rows, span, seq_len):
    roomy = [row for row in rows if room(row, seq_len) >= size(span)]
    return min(roomy, key=lambda row: room(row, seq_len), default=None)


def best_fit(lengths, seq_len, seed=0, lap=0, shuffle=True):
    wanted = -(-max(seq_len, 4096) * sum(lengths) // (16 * seq_len * len(lengths)))
    places = max(4, min(wanted, 128)) * seq_len
    window = places - places // 200
    tape = tape_twin.tape(lengths, seq_len, seed, lap, shuffle)
    windows = (tape[at : at + window] for at in range(0, len(tape), window))
    return [row for each in windows for row in packed_window(each, seq_len)]


def packed_window(places, seq_len):
    rows, left_over = [[] for _ in range(-(-len(places) // seq_len))], []
    pieces = [piece for span in tape_twin.spans(places) for piece in in_pieces(span, seq_len)]
    for piece in sorted(pieces, key=size, reverse=True):
        row = fullest_with_room(rows, piece, seq_len)
        (left_over if row is None else row).append(piece)
    for row in sorted(rows, key=lambda row: room(row, seq_len), reverse=True):
        while left_over and room(row, seq_len):
            document, start, stop = left_over.pop(0)
            end = min(stop, start + room(row, seq_len))
            row.append((document, start, end))
            left_over[:0] = [(document, end, stop)] * (end < stop)
    return rows


def whole(lengths, seq_len, seed=0, lap=0, shuffle=True, too_long="raise"):
    k = key(13, seed, lap) if shuffle else key(13, 0, 0)
    full_rows, by_length = [], {}
    for document, length in enumerate(lengths):
        pieces = in_pieces((document, 0, length), seq_len)
        if len(pieces) > 1:
            pieces = {"split": pieces, "truncate": pieces[:1], "drop": []}[too_long]
        full_rows += [[piece] for piece in pieces[:-1]]
        for piece in pieces[-1:]:
            by_length.setdefault(size(piece), []).append(piece)
    rows = []
    for length, pieces in sorted(by_length.items(), reverse=True):
        for slot in range(len(pieces)):
            piece = pieces[permute(len(pieces), absorb(k, length), slot)]
            if (row := fullest_with_room(rows, piece, seq_len)) is None:
                rows.append(row := [])
            row.append(piece)
    rows = full_rows + rows
    return [rows[permute(len(rows), absorb(k, 0), index)] for index in range(len(rows))]


def item(documents, row, seq_len, *, isolate=True, exclude=(), masks=None, pad_token=0):
    """The inputs, each one's next token, whether that is a target, and the positions."""
    places = [(document, at) for document, start, stop in row for at in range(start, stop)]
    inputs, following, counted = [documents[d][at] for d, at in places], [], []
    for (document, at), after in zip(places, [*places[1:], None], strict=True):
        is_last = at + 1 == len(documents[document])
        target = after if is_last else (document, at + 1)
        following.append(pad_token if target is None else documents[target[0]][target[1]])
        counted.append(
            (not is_last or (isolate is not True and after is not None and after[1] == 0))
            and target[0] not in exclude
            and (masks is None or bool(masks[target[0]][target[1]]))
        )
    padding = seq_len - len(places)
    lengths = [*map(size, row), padding] if isolate else [seq_len]
    return (
        inputs + [pad_token] * padding,
        following + [pad_token] * padding,
        counted + [False] * padding,
        [position for length in lengths for position in range(length)],
    )


def styled(item, style):
    inputs, following, counted, positions = item
    targets = [token if counts else -100 for token, counts in zip(following, counted, strict=True)]
    return {"position_ids": positions} | {
        "plain": {"input_ids": inputs, "targets": targets},
        "transformers": {
            "input_ids": inputs,
            "shift_labels": targets,
            "labels": [-100, *targets[:-1]],
        },
        "megatron": {"tokens": inputs, "labels": following, "loss_mask": list(map(float, counted))},
    }[style]
