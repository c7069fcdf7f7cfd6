"""What the proxy is told, and what it tells."""

from dataclasses import dataclass, field

DRAWN = ("slow", "unavailable", "cut_short", "error_page", "weak_tag")


@dataclass
class Faults:
    #: Seconds added to every request.
    delay: float = 0
    #: The shares of requests that take `slow_seconds`, that get a 503, and that lose half a body.
    slow: float = 0
    unavailable: float = 0
    cut_short: float = 0
    #: Those that get a page with status 200 in place of their answer, and whose ETag is made weak.
    error_page: float = 0
    weak_tag: float = 0
    slow_seconds: float = 3
    seed: int = 0
    #: All those befall only the requests whose path or query holds this.
    only: str = ""
    #: "refuse" closes the port. "reset" drops each connection at its request.
    outage: str | None = None
    #: Drops Range, and the signature that covers it: so the bucket must be public.
    ignore_range: bool = False
    #: A listing that is cut loses the token with which it goes on.
    drop_tokens: bool = False


@dataclass
class Counts:
    requests: int = 0
    #: In the bodies of responses.
    bytes: int = 0
    #: The requests for each "bucket/key". A listing has no key.
    keys: dict[str, int] = field(default_factory=dict)
    #: The requests that each access key signed.
    signers: dict[str, int] = field(default_factory=dict)
    listings: int = 0
    connections: int = 0
    most_at_once: int = 0
    #: How often each fault befell.
    slow: int = 0
    unavailable: int = 0
    cut_short: int = 0
    error_page: int = 0
    weak_tag: int = 0
