"""Records the arithmetic that a function does on one integer, so that it can be redone for another in microseconds.

The function is given a `Count` in the integer's place. Whatever it learns of the value, by a comparison or by
converting it, becomes a condition, and the recording serves only those values for which every condition holds.
"""

import operator
from collections.abc import Callable
from typing import Any

_Operation = Callable[[Any, Any], Any]


class Recording:
    def __init__(self, value: int) -> None:
        self._values: list[Any] = [value]
        # Each result's index in the values, by its operation, its operands' indices, and whether it is a condition.
        self._steps: dict[tuple[_Operation, int, int, bool], int] = {}
        self._constants: dict[int, int] = {}
        self.count = Count(self, 0, value)

    def index(self, value: "int | Count") -> int:
        """Where a replay's results have it."""
        if isinstance(value, Count) and value.recording is self:
            return value.index
        if (constant := int(value)) not in self._constants:
            self._constants[constant] = len(self._values)
            self._values.append(constant)
        return self._constants[constant]

    def step(self, operation: _Operation, left: "int | Count", right: "int | Count", is_condition: bool) -> Any:
        key = (operation, self.index(left), self.index(right), is_condition)
        if key not in self._steps:
            self._values.append(operation(self._values[key[1]], self._values[key[2]]))
            self._steps[key] = len(self._values) - 1
        index = self._steps[key]
        return self._values[index] if is_condition else Count(self, index, self._values[index])

    def replayer(self) -> Callable[[int], list[int] | None]:
        """A function from another value to all the results so far, or None if a condition fails."""
        recorded, steps = list(self._values), [(*key, index) for key, index in self._steps.items()]

        def replay(value: int) -> list[int] | None:
            values = recorded.copy()
            values[0] = value
            for operation, left, right, is_condition, index in steps:
                values[index] = operation(values[left], values[right])
                if is_condition and values[index] != recorded[index]:
                    return None
            return values

        return replay


def _recorded(operation: _Operation, is_condition: bool = False) -> _Operation:
    def method(count: "Count", other: Any) -> Any:
        if isinstance(other, (int, Count)):
            return count.recording.step(operation, count, other, is_condition)
        return operation(int(count), other) if isinstance(other, float) else NotImplemented

    return method


def _both_ways(operation: _Operation, is_condition: bool = False) -> tuple[_Operation, _Operation]:
    return _recorded(operation, is_condition), _recorded(lambda right, left: operation(left, right), is_condition)


class Count:
    """It is no subclass of `int`, so nothing can read its value unnoticed."""

    def __init__(self, recording: Recording, index: int, value: int) -> None:
        self.recording, self.index, self.value = recording, index, value

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __lshift__, __rlshift__ = _both_ways(operator.lshift)
    __rshift__, __rrshift__ = _both_ways(operator.rshift)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv, True)
    __pow__, __rpow__ = _both_ways(operator.pow, True)
    __lt__, __gt__ = _both_ways(operator.lt, True)
    __le__, __ge__ = _both_ways(operator.le, True)
    __eq__ = _recorded(operator.eq, True)

    def __neg__(self) -> Any:
        return self.recording.step(operator.sub, 0, self, False)

    def __bool__(self) -> bool:
        return bool(self.recording.step(operator.ne, self, 0, True))

    def __index__(self) -> int:
        return int(self.recording.step(operator.add, self, 0, True))

    def __hash__(self) -> int:
        return hash(int(self))

    def __repr__(self) -> str:
        return repr(int(self))

    def bit_length(self) -> int:
        return int(self.recording.step(_bit_length, self, 0, True))


def _bit_length(value: int, _: int) -> int:
    return value.bit_length()
