import gc

from opweave.machine import collector


def test_what_a_program_has_frozen_stays_frozen_and_is_counted_once(monkeypatch):
    counts, count = [], gc.get_freeze_count
    monkeypatch.setattr(collector, "_has_seen_frozen", False)
    monkeypatch.setattr(gc, "get_freeze_count", lambda: counts.append(count()) or counts[-1])
    gc.freeze()
    try:
        for _ in range(3):
            with collector.collector_paused():
                assert not gc.isenabled()
        assert gc.isenabled()
        assert count() > counts[0] / 2
        assert len(counts) == 1
    finally:
        gc.unfreeze()
