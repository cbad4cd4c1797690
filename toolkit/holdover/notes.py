"""What Holdover tells its user about a call. Code goes by a note's kind, and people read its text."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    UNFOLLOWED = enum.auto()  # the pipeline's loop cannot be followed, so no policy can serve it
    MISMATCH = enum.auto()  # this policy cannot serve the request
    OUTSIDE = enum.auto()  # it was served, though under conditions that were not measured
    DEVIATION = enum.auto()  # the run did not go as planned


class Mismatch(ValueError):
    """The policy was made for another schedule, model or kind of request."""


class Note(NamedTuple):
    kind: Kind
    text: str
    topic: str = ""  # notes on one topic warn only once, whatever their figures


def computed_in_full(kind: Kind, reason: object) -> Note:
    return Note(kind, f"Steps were computed in full because {reason}.")
