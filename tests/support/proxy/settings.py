"""What the proxy is told, and what it tells."""

from dataclasses import dataclass, field


@dataclass
class Faults:
    #: Seconds added to every request.
    delay: float = 0
    #: The shares of requests that take `slow_seconds`, that get a 503, and that lose half a body.
    slow: float = 0
    unavailable: float = 0
    cut_short: float = 0
    slow_seconds: float = 3
    seed: int = 0
    #: Those three befall only the requests whose path or query holds this.
    only: str = ""
    #: "refuse" closes the port. "reset" drops each connection at its request.
    outage: str | None = None
    #: Drops Range, and the signature that covers it: so the bucket must be public.
    ignore_range: bool = False


@dataclass
class Counts:
    requests: int = 0
    #: In the bodies of responses.
    bytes: int = 0
    #: The requests for each "bucket/key". A listing has no key.
    keys: dict[str, int] = field(default_factory=dict)
    listings: int = 0
    connections: int = 0
    most_at_once: int = 0
    #: How often each fault befell.
    slow: int = 0
    unavailable: int = 0
    cut_short: int = 0
