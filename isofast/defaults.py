"""Tells a default from a number that the caller chose."""


class Default(float):
    """A value that follows from another field of a dataclass.

    `dataclasses.replace` passes every field on, so it could not otherwise be worked out afresh.
    """


class DefaultCount(int):
    """A count in whose place an older run keeps its own."""


def is_unset(value: object) -> bool:
    return value is None or isinstance(value, Default | DefaultCount)
