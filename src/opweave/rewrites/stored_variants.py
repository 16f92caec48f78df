"""Keeps the rewritten forms of stored programs in the cache. A loaded one still goes through the self-check."""

import contextlib
from collections.abc import Sequence

from opweave.capture.descriptions import UnstorableError
from opweave.capture.first_look import software_key
from opweave.ir.program import Program
from opweave.machine.software import digest_of
from opweave.machine.trusted_files import newest_files, read_trusted, write_trusted
from opweave.rewrites.variants import Variant, rewritten


def stored_or_rewritten(program: Program, names: Sequence[str]) -> Variant:
    if not program.digest:
        return rewritten(program, names)
    # These import only if torch's private parts are in place, as they are once a program has been stored.
    from opweave.capture.dynamo.stored.frames import FOLDER
    from opweave.capture.dynamo.stored.pickling import dumps, loads

    lengths, name = program.lengths, f"{digest_of(software_key(), program.digest, names)}.variant"
    for content in filter(None, map(read_trusted, newest_files(FOLDER, name))):
        variant, conditions = loads(content, lambda _: lengths)
        if lengths is None or lengths.adopt(conditions):
            return variant  # type: ignore[no-any-return]
    made = rewritten(program, names)
    with contextlib.suppress(UnstorableError):
        conditions, references = (list(lengths.conditions), {id(lengths): None}) if lengths else ([], {})
        write_trusted(FOLDER, name, dumps((made, conditions), references))
    return made
