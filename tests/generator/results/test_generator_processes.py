import subprocess
import sys

from generator.campaign import Outcome
from generator.program import Piece, Place, Program
from generator.replay import save
from generator.verdict import Verdict
from generator.worker import Worker


def program_with(code):
    return Program(0, (Piece("planted", {Place.SETUP: code}),))


def test_a_worker_reports_a_crash_and_a_hang_and_goes_on():
    with Worker(patience_s=1) as worker:
        assert worker.judge("while True: pass", "compile").kind == "hang"
        worker.patience_s = 100
        assert worker.judge("import os; os._exit(7)", "compile").failure == "the process ended with status 7"
        assert worker.judge(program_with("pass").source("compile"), "compile").is_scheduled


def test_a_saved_failure_runs_by_itself(tmp_path):
    program = program_with("name = front.__name__")
    path = save(Outcome(program, "compile", Verdict("planted")), tmp_path)
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=150, cwd=tmp_path)
    assert done.returncode == 1
    assert "value of name: expected 'Plain', got 'Opweave'" in done.stdout
