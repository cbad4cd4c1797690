"""The Pareto front of cost and quality."""

from collections.abc import Callable, Iterable


def pareto_front[T](items: Iterable[T], cost: Callable[[T], float], quality: Callable[[T], float]) -> list[T]:
    """The items that are better than everything as cheap, cheapest first."""
    front: list[T] = []
    for item in sorted(items, key=lambda item: (cost(item), -quality(item))):
        if not front or quality(item) > quality(front[-1]):
            front.append(item)
    return front
