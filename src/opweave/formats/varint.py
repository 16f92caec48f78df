"""Protobuf's variable-length integers, for recognising a file without protobuf."""


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """The value, as far as the data goes, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    return value, len(data)
