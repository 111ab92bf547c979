"""Integer arithmetic that sizes pages, panels and grids."""


def ceil_div(count: int, unit: int) -> int:
    """Returns how many whole units are needed to hold `count`."""
    return -(-count // unit)
