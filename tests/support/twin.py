"""Every order in plain Python, written from docs/orders.md. It is the oracle for the Rust."""

import heapq
import math
from functools import cache
from itertools import accumulate

M32, M64 = 2**32 - 1, 2**64 - 1


def absorb(state, *words):
    for word in words:
        x = ((state ^ (word & M64)) + 0x9E3779B97F4A7C15) & M64
        x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & M64
        x = ((x ^ x >> 27) * 0x94D049BB133111EB) & M64
        state = x ^ x >> 31
    return state


def key(*words):
    return absorb(0, *words)


def scramble(half, round_key):
    x = ((half ^ round_key) * 0x85EBCA6B) & M32
    return ((x ^ x >> 15) * 0xC2B2AE35) & M32


def permute(n, k, x):
    bits = max(1, ((n - 1).bit_length() + 1) // 2)
    radix = -(-n >> bits)
    pairs = 16 if n <= 32 else 8 if n <= 512 else 6 if n <= 2**19 else 4
    while True:
        high, low = divmod(x, 1 << bits)
        for pair in range(pairs):
            word = absorb(k, n, pair)
            high = (high + (scramble(low, word & M32) * radix >> 32)) % radix
            low = (low + (scramble(high, word >> 32) >> 32 - bits)) % (1 << bits)
        x = high << bits | low
        if x < n:
            return x


def shuffle(n, seed, epoch, position):
    return permute(n, key(1, seed, epoch), position)


def chunked(n, chunk, seed, reader, lap, position):
    k, (number, within) = key(14, seed, reader, lap), divmod(position, chunk)
    if number < n // chunk:
        number = permute(n // chunk, absorb(k, 1), number)
    return ((absorb(k, 0) * n >> 64) + number * chunk + within) % n


def decompose(weight):
    exponent = max(math.frexp(weight)[1] + 1022, 1) if weight else 1
    return int(math.ldexp(weight, 1075 - exponent)), exponent


def integer_weights(weights):
    top = decompose(max(weights))[1]
    aligned = [m << 11 >> top - e for m, e in map(decompose, weights)]
    excess = max(sum(aligned).bit_length() - 62, 0)
    return [max(a >> excess, int(w > 0)) for a, w in zip(aligned, weights, strict=True)]


def light_count(share, k, t):
    j, f = divmod(t * share, 2**64)
    own = absorb(k, j)
    if f >= share:
        return j + (own < f)
    a = share - f
    return j + (absorb(k, j - 1) < 2**64 - a and own < f + (own >> 32) * (a >> 32))


def phase_counts(weights, k, t):
    heap = sorted((w, at) for at, w in enumerate(integer_weights(weights)) if w)
    nodes = []
    while len(heap) > 1:
        (a, light), (b, heavy) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (a + b, len(weights) + len(nodes)))
        nodes.append((light, heavy, (a << 64) // (a + b)))
    counts = {heap[0][1]: t}
    for at, (light, heavy, share) in reversed(list(enumerate(nodes))):
        total = counts[len(weights) + at]
        counts[light] = light_count(share, absorb(k, at), total)
        counts[heavy] = total - counts[light]
    return [counts.get(source, 0) for source in range(len(weights))]


def mixture_draw(schedule, seed, position):
    """The source at an absolute position, and its draw number."""

    def draws(t):
        ends = [start for start, _ in schedule[1:]] + [t]
        phases = [
            phase_counts(weights, key(2, seed, start), max(min(end, t) - start, 0))
            for (start, weights), end in zip(schedule, ends, strict=True)
        ]
        return [sum(column) for column in zip(*phases, strict=True)]

    before, after = draws(position), draws(position + 1)
    (source,) = (at for at in range(len(before)) if after[at] != before[at])
    return source, before[source]


def mixture(sizes, schedule, epoch_size, seed, epoch, position, own=()):
    """`own` gives some sources' lap sizes, and their functions from (lap, position) to row."""
    source, draw = mixture_draw(schedule, seed, epoch * epoch_size + position)
    if source in own:
        lap_size, row_at = own[source]
        return sum(sizes[:source]) + row_at(*divmod(draw, lap_size))
    lap, row = divmod(draw, sizes[source])
    return sum(sizes[:source]) + permute(sizes[source], key(3, seed, source, lap), row)


def repeated(order, repeats, epoch_size=None):
    return [index for index in order for _ in range(repeats)][:epoch_size]


def alias_draws(weights, seed, epoch, positions):
    mass, n = integer_weights(weights), len(weights)
    capacity = -(-sum(mass) // n)
    missing = capacity * n - sum(mass)
    each = -(-missing // sum(m > 0 for m in mass))
    for at in (at for at in range(n) if mass[at]):
        mass[at], missing = mass[at] + min(each, missing), max(missing - each, 0)
    heavies, alias = [at for at in range(n) if mass[at] >= capacity], {}
    for short in [at for at in range(n) if mass[at] < capacity]:
        while True:
            alias[short] = heavies[0]
            mass[heavies[0]] -= capacity - mass[short]
            if mass[heavies[0]] >= capacity:
                break
            short = heavies.pop(0)
    for position in positions:
        draw = key(4, seed, epoch, position)
        column = draw * n >> 64
        yield column if absorb(draw, 0) * capacity >> 64 < mass[column] else alias[column]


@cache
def log2_table(row):
    if row == 1024:
        return 1 << 56
    x, log = 1024 + row << 53, 0
    for _ in range(56):
        x = x * x >> 63
        x, log = x >> (x >> 64), log << 1 | x >> 64
    return log


def log2(x):
    row, between = divmod((x << 64 - x.bit_length()) - 2**63, 2**53)
    rise = between * (log2_table(row + 1) - log2_table(row)) >> 53
    return (x.bit_length() - 1 << 56) + log2_table(row) + rise


def race(weights, seed, epoch):
    def time(index):
        mantissa, exponent = decompose(weights[index])
        wait = (64 << 56) - log2(key(5, seed, epoch, index) | 1)
        return (log2(wait) >> 8) - (log2(mantissa) >> 8) - (exponent << 48)

    return sorted((index for index, weight in enumerate(weights) if weight), key=time)


def even_parts(items, parts):
    ends = list(accumulate(len(items[part::parts]) for part in range(parts)))
    return [items[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def blocks(sizes, open_blocks, lanes, seed, epoch):
    order = [permute(len(sizes), key(6, seed, epoch), at) for at in range(len(sizes))]
    tape = [(b, sum(sizes[:b]) + row) for b in order for row in range(sizes[b])]
    out, window = [None] * len(tape), 0
    for lane, stretch in enumerate(even_parts(tape, lanes)):
        touched, stream = list(dict.fromkeys(block for block, _ in stretch)), []
        for members in even_parts(touched, -(-len(touched) // open_blocks)):
            rows = [index for block, index in stretch if block in members]
            k = key(7, seed, epoch, window)
            stream += [rows[permute(len(rows), k, at)] for at in range(len(rows))]
            window += 1
        out[lane::lanes] = stream
    return out


def token_batches(order, lengths, max_tokens, cost, seed, epoch, max_rows=math.inf):
    lengths = [min(int(length), max_tokens) for length in lengths]
    size = min(max(max_tokens, 2**14), 2**22)
    for window, start in enumerate(range(0, len(order), size)):
        samples, batches, room = order[start : start + size], [], []
        if cost == "padded":
            samples.sort(key=lambda index: -lengths[index])
            while samples:
                rows = min(max_tokens // max(lengths[samples[0]], 1), max_rows)
                batches.append(samples[:rows])
                del samples[:rows]
        for index in samples:
            length, recent = max(lengths[index], 1), range(len(batches))[-8:]
            fits = (at for at in recent if room[at] >= length and len(batches[at]) < max_rows)
            at = next(fits, len(batches))
            if at == len(batches):
                batches.append([])
                room.append(max_tokens)
            batches[at].append(index)
            room[at] -= length
        k = key(8, seed, epoch, window)
        yield from (batches[permute(len(batches), k, at)] for at in range(len(batches)))
