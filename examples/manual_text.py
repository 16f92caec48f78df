"""Real text that needs no download: the paragraphs of Python's manual, each either prose or code."""

import random
from pydoc_data.topics import topics


def labelled_paragraphs() -> list[tuple[str, int]]:
    """The label is 1 for indented paragraphs, which are mostly code and grammar."""
    paragraphs = {part for topic in topics.values() for part in topic.split("\n\n") if len(part) > 40}
    labelled = sorted((" ".join(part.split()), int(part.startswith(" "))) for part in paragraphs)
    random.Random(0).shuffle(labelled)
    return labelled
