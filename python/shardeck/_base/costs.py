"""What a bucket charges."""

_DOLLARS_A_REQUEST = 0.0004 / 1000
_DOLLARS_WORTH_TELLING = 1


def of_requests(requests: float) -> float:
    """In dollars at S3's price, or 0 if that is too little to tell."""
    dollars = requests * _DOLLARS_A_REQUEST
    return dollars if dollars >= _DOLLARS_WORTH_TELLING else 0
