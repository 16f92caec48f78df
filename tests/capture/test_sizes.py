"""Sizes that are expressions, against Python's ints."""

import operator

from hypothesis import given
from hypothesis import strategies as st

from opweave.ir.sizes import Lengths, Size

OPERATORS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, max, min]
lengths = st.tuples(st.integers(2, 9), st.integers(2, 9))
lines = st.lists(st.tuples(st.sampled_from(OPERATORS), st.integers(0, 99), st.integers(0, 99)), max_size=6)


def computed(first, second, program):
    values = [first, second, 1, 4]
    for function, left, right in program:
        divisor = values[right % len(values)]
        values.append(function(values[left % len(values)], divisor if divisor else 3))
    return values


@given(lengths, lengths, lines)
def test_an_expression_is_right_wherever_its_conditions_hold(now, later, program):
    scope = Lengths(now)
    sizes = computed(scope.variable("n0"), scope.variable("n1"), program)
    assert scope.admits(now)
    for values in filter(scope.admits, (now, later)):
        scope.values = values
        assert [size.value if type(size) is Size else size for size in sizes] == computed(*values, program)


def test_using_a_size_as_an_int_fixes_it():
    scope = Lengths((3,))
    assert list(range(scope.variable("n0"))) == [0, 1, 2]
    assert not scope.admits((4,))
