"""For a backend that has nothing to add."""


def unchanged[Function](function: Function) -> Function:
    return function
