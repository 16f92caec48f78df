import pytest

from opweave.core.units import format_number


@pytest.mark.parametrize(
    ("value", "text"), [(1380.4, "1,380"), (999.7, "1,000"), (12.345, "12.3"), (2.0, "2"), (1.234e-5, "0.0000123")]
)
def test_numbers_have_no_exponent(value, text):
    assert format_number(value) == text
