"""Showing text that came from a file."""


def printable(text: str) -> str:
    """Control characters become escapes, so that a name cannot steer a terminal or start a new line."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else letter.encode("unicode_escape").decode() for letter in text)
