"""Numbers as people read them."""


def percent(part: float, whole: float) -> str:
    """Never rounds to all or to nothing, which would be a different claim."""
    if part <= 0 or whole <= 0:
        return "0%"
    if part >= whole:
        return "100%"
    share = 100 * part / whole
    return "<0.1%" if share < 0.1 else f"{min(share, 99.9):.1f}%"


def compact(number: float) -> str:
    """Three digits at most, such as 0.25, 950 or 12.5k."""
    return "".join(_scaled(number))


def size(count: float) -> str:
    digits, prefix = _scaled(count)
    return f"{digits} {prefix}B"


def _scaled(number: float) -> tuple[str, str]:
    for prefix in ("", "k", "M", "G"):
        if number < 999.5:
            return f"{round(number, 3):.3g}", prefix
        number /= 1000
    return f"{number:.3g}", "T"
