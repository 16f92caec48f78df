"""A rough time from shapes alone, on a nominal core. Good for first guesses and proportions only."""

_CALL_S, _BYTE_S, _FLOP_S = 2e-6, 1 / 20e9, 1 / 80e9
MESSAGE_S = 3e-4  # The host's time to end a piece, send, receive, and begin another.

ESTIMATE_NOTE = "Times are estimated from shapes, for a nominal core of 80 GFLOP/s and 20 GB/s; none is measured."


def estimate_s(multiplications: float = 0, touched_bytes: float = 0) -> float:
    return _CALL_S + 2 * multiplications * _FLOP_S + touched_bytes * _BYTE_S
