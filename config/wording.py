"""Small helpers for sentences that hold numbers."""


def counted(count: int, noun: str) -> str:
    """`1 URL`, `2,000 URLs`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
