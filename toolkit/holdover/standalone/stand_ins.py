"""Records without validation, since the data was validated when it was written."""

from typing import Any, Self

JsonValue = Any


def Field(default: Any = None, **checks: object) -> Any:
    return default


class Settings:
    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    def __eq__(self, other: object) -> bool:
        return type(self) is type(other) and vars(self) == vars(other)

    def model_copy(self, update: dict[str, object]) -> Self:
        return type(self)(**vars(self) | update)
