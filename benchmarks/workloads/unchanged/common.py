"""What the scripts share: real text that needs no download, their length, and how they give their result.

None of them mentions opweave. An argument scales a script's length. Each saves its model in the working folder.
"""

import json
import random
import sys
from pydoc_data.topics import topics


def scaled(count: int) -> int:
    return max(round(count * float(sys.argv[1] if sys.argv[1:] else 1)), 1)


def paragraphs() -> list[tuple[str, int]]:
    """Of Python's manual. The label is 1 for indented ones, which are mostly code."""
    found = {part for topic in topics.values() for part in topic.split("\n\n") if len(part) > 40}
    labelled = sorted((" ".join(part.split()), int(part.startswith(" "))) for part in found)
    random.Random(0).shuffle(labelled)
    return labelled


def finish(loss: float) -> None:
    print(json.dumps({"loss": float(loss)}))
