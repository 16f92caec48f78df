"""Makes JSON of what Kineto writes: it prints some numbers as C++ does, and puts texts in quotes without escaping.

A quote inside a text looks like its end, so the repair goes by how Kineto lays out its lines.
"""

import json
import re

_BARE_WORD = re.compile(rb'(?<=": )(?:-?inf|-?nan|undefined)(?=\s*[,}])')
_LAYOUTS = [  # Each is (before, text, after).
    re.compile(rb'(.*?"name": ")(.*)(", "pid": .*)'),  # An event's name among other fields, in older releases.
    re.compile(rb'(.*?"traceName": ")(.*)("[\s,}]*)'),
    re.compile(rb'(\s*"name": ")(.*)(",?\s*)'),
    re.compile(rb'(\s*"[^"]*": ")((?:(?!": ).)*)(",?\s*)'),  # Any other field that has the line to itself.
]
_TEXT = rb'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+"'
_KEY_OR_END = rb"\s*(?:[\]}]|,?\s*$|,\s*%b\s*:)" % _TEXT
# Outside texts anything goes. A field's text must be followed by the next key, or by the end of its object or line.
_SOUND_LINE = re.compile(rb'(?::\s*%b(?=%b)|:(?!\s*")|[^":]|%b)*+' % (_TEXT, _KEY_OR_END, _TEXT))
_LONGEST_LINE_BYTES = 2**16  # A longer one is a file that was saved without line breaks.


def repaired(data: bytes) -> bytes:
    return b"\n".join(map(_with_escapes, _BARE_WORD.sub(b"null", data).split(b"\n")))


def _with_escapes(line: bytes) -> bytes:
    if len(line) > _LONGEST_LINE_BYTES or _SOUND_LINE.fullmatch(line):
        return line
    for layout in _LAYOUTS:
        if found := layout.fullmatch(line):
            before, text, after = found.groups()
            escaped = json.dumps(text.decode(errors="replace"))[1:-1]
            return before + escaped.encode() + after
    return line
