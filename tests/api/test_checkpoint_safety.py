"""Saves and loads beside each other, killed saves, full disks, damaged files, files with code in them, and URLs."""

import collections
import datetime
import errno
import fcntl
import multiprocessing
import os
import pickle
import resource
import secrets
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import fsspec
import pytest
import torch
from manual import ROOT
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict

import opweave

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


class Run:
    """All its weights and momenta are one number, so a mixture of two checkpoints shows."""

    def __init__(self, number, width=4):
        self.model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.5)
        for parameter in self.model.parameters():
            nn.init.constant_(parameter, number)
            self.optimizer.state[parameter]["momentum_buffer"] = torch.full_like(parameter, number)
        step = opweave.TrainStep(self.model, self.optimizer, lambda model, x: model(x).sum())
        self.save, self.load = step.save_checkpoint, step.load_checkpoint

    def save_plainly(self, folder):
        weights, state = get_state_dict(self.model, self.optimizer)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)

    @property
    def number(self):
        momenta = [state["momentum_buffer"] for state in self.optimizer.state.values()]
        assert len(momenta) == 4
        return torch.cat([tensor.flatten() for tensor in (*self.model.parameters(), *momenta)]).unique().item()


def number_in(folder, width=4):
    run = Run(0, width)
    run.load(folder)
    return run.number


def names_in(folder):
    files, path = fsspec.url_to_fs(str(folder))
    return sorted(name.rpartition("/")[2] for name in files.ls(path, detail=False))


@pytest.fixture(params=["disk", "memory://"])
def folder(request, tmp_path):
    if request.param == "disk":
        yield tmp_path
    else:
        yield (url := f"memory://{secrets.token_hex(4)}/run")
        fsspec.filesystem("memory").rm(url, recursive=True)


def before_call(monkeypatch, name, action):
    """`action` runs once, just before the next call of that function of torch's."""
    original = getattr(torch, name)

    def interrupted(*args, **kwargs):
        monkeypatch.setattr(torch, name, original)
        action()
        return original(*args, **kwargs)

    monkeypatch.setattr(torch, name, interrupted)


def test_a_save_that_begins_and_ends_during_another_takes_nothing_from_it(folder, monkeypatch):
    before_call(monkeypatch, "save", lambda: Run(2).save(folder))
    Run(1).save(folder)
    assert number_in(folder) == 1
    assert len(names_in(folder)) == 2


def test_a_save_during_a_load_leaves_it_one_whole_checkpoint(folder, monkeypatch):
    Run(1).save(folder)
    before_call(monkeypatch, "load", lambda: Run(2).save(folder))
    assert number_in(folder) in (1, 2)
    assert number_in(folder) == 2


def test_threads_save_and_load_at_once(folder):
    def save_and_load(run):
        for _ in range(5):
            run.save(folder)
            assert number_in(folder) in (1, 2, 3)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(save_and_load, [Run(1), Run(2), Run(3)]))
    assert len(names_in(folder)) == 2


def test_a_save_whose_lock_another_host_cannot_see_fails_and_spares_the_other(tmp_path, monkeypatch):
    def replace_after_another_save(*paths):
        monkeypatch.setattr(os, "replace", replace)
        Run(2).save(tmp_path)
        replace(*paths)

    replace = os.replace
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    monkeypatch.setattr(os, "replace", replace_after_another_save)
    with pytest.raises(opweave.OpweaveError, match="another save"):
        Run(1).save(tmp_path)
    assert number_in(tmp_path) == 2


def test_a_file_system_without_locks_serves(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    before_call(monkeypatch, "save", lambda: Run(2).save(tmp_path))
    Run(1).save(tmp_path)
    assert number_in(tmp_path) == 1


def save_until_killed(run, folder, module, name):
    setattr(module, name, lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL))
    torch.set_num_threads(1)
    run.save(folder)


@pytest.mark.parametrize(
    ("module", "name", "survivor"), [(torch, "save", 1), (os, "replace", 1), (shutil, "rmtree", 2)]
)
def test_what_a_killed_save_left_goes_before_the_next_one_writes(module, name, survivor, tmp_path, monkeypatch):
    Run(1).save(tmp_path)
    child = multiprocessing.get_context("fork").Process(target=save_until_killed, args=(Run(2), tmp_path, module, name))
    child.start()
    child.join(60)
    assert child.exitcode == -signal.SIGKILL
    assert number_in(tmp_path) == survivor
    left, seen = set(names_in(tmp_path)), set()
    before_call(monkeypatch, "save", lambda: seen.update(names_in(tmp_path)))
    Run(3).save(tmp_path)
    assert len(left) > 2 and len(left & seen) == 2
    assert number_in(tmp_path) == 3


@pytest.mark.parametrize(("age_days", "stays"), [(0, True), (2, False)])
def test_behind_a_url_an_unfinished_save_is_removed_after_a_day(age_days, stays):
    files, url = fsspec.filesystem("memory"), f"memory://{secrets.token_hex(4)}"
    unfinished = f"{url}/opweave-{'0' * 16}"
    files.pipe({f"{unfinished}/__0_0.distcp": b"data", f"{unfinished}.saving": b""})
    files.open(f"{unfinished}.saving").modified -= datetime.timedelta(age_days)
    Run(1).save(url)
    assert files.exists(unfinished) == stays
    files.rm(url, recursive=True)


def test_a_write_that_fails_part_way_is_named_and_leaves_nothing(tmp_path):
    Run(1, 256).save(tmp_path)
    names, run, limits = names_in(tmp_path), Run(2, 256), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(opweave.OpweaveError, match=r"File too large\. Any earlier one is whole"):
            run.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names_in(tmp_path) == names
    assert number_in(tmp_path, 256) == 1


def test_ctrl_c_during_a_save_leaves_nothing(folder, monkeypatch, ordinary_ctrl_c):
    Run(1).save(folder)
    names = names_in(folder)
    before_call(monkeypatch, "save", lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        Run(2).save(folder)
    assert names_in(folder) == names
    assert number_in(folder) == 1


def test_ctrl_c_waits_until_a_load_that_has_begun_to_change_things_is_complete(tmp_path, ordinary_ctrl_c):
    Run(1).save(tmp_path)
    run = Run(2)
    run.model[0].register_load_state_dict_post_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run.load(tmp_path)
    assert run.number == 1


@pytest.mark.parametrize("save", ["save", "save_plainly"])
def test_a_page_of_zeros_in_any_tensor_is_refused(save, tmp_path):
    getattr(Run(1, 64), save)(tmp_path)
    file, run, page = next(tmp_path.rglob("*.distcp")), Run(2, 64), torch.ones(1024).numpy().tobytes()
    sound = file.read_bytes()
    for start in (sound.find(page), sound.rfind(page)):  # In the first weight, and in the last momentum.
        file.write_bytes(sound[:start] + bytes(len(page)) + sound[start + len(page) :])
        with pytest.raises(opweave.OpweaveError, match=r"weight.* in .*distcp is damaged"):
            run.load(tmp_path)
        assert run.number == 2


@pytest.mark.parametrize("pattern", [".metadata", "*.distcp"])
def test_a_flipped_bit_is_refused_or_changes_nothing(pattern, tmp_path):
    Run(1).save(tmp_path)
    file, refusals = next(tmp_path.rglob(pattern)), 0
    sound = file.read_bytes()
    for position in range(0, len(sound), len(sound) // 60):
        damaged, run = bytearray(sound), Run(2)
        damaged[position] ^= 1 << position % 8
        file.write_bytes(damaged)
        try:
            run.load(tmp_path)
        except opweave.OpweaveError as error:
            refusals += "damaged" in str(error)
            assert run.number == 2
        else:
            assert run.number == 1
    assert refusals > 10


def test_a_checkpoint_has_checksums_even_if_torchs_are_turned_off(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        Run(1).save(tmp_path / "ours")
        Run(1).save_plainly(tmp_path / "plain")
    finally:
        torch.serialization.set_crc32_options(True)
    assert number_in(tmp_path / "plain") == 1
    file = next((tmp_path / "ours").rglob("*.distcp"))
    file.write_bytes(file.read_bytes().replace(torch.ones(16).numpy().tobytes(), bytes(64)))
    with pytest.raises(opweave.OpweaveError, match="damaged"):
        number_in(tmp_path / "ours")


def test_a_checkpoint_of_version_1_is_checked_for_damage_too(tmp_path):
    shutil.copytree(ROOT / "tests" / "api" / "checkpoint-v1", tmp_path, dirs_exist_ok=True)
    file = next(tmp_path.rglob("*.distcp"))
    file.write_bytes(file.read_bytes().replace(torch.tensor([-0.5, -1.0]).numpy().tobytes(), bytes(8)))
    model = nn.Linear(2, 1, bias=False)
    step = opweave.TrainStep(model, torch.optim.SGD(model.parameters()), lambda model, x: model(x).sum())
    with pytest.raises(opweave.OpweaveError, match=r"model\.weight in .* is damaged"):
        step.load_checkpoint(tmp_path)


@dataclass
class MakesAFolder:
    path: Path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("place", ["metadata", "setting", "nested setting"])
def test_no_code_from_the_files_runs(place, tmp_path):
    run, code = Run(1), MakesAFolder(tmp_path / "made")
    run.optimizer.param_groups[0]["note"] = code if place == "setting" else collections.deque([(code,)])
    run.save_plainly(tmp_path)
    if place == "metadata":
        (tmp_path / ".metadata").write_bytes(pickle.dumps(code))
    run = Run(2)
    with pytest.raises(opweave.OpweaveError, match=r"needs posix\.mkdir, which could run code"):
        run.load(tmp_path)
    assert not code.path.exists()
    assert run.number == 2


def test_a_file_cannot_change_a_class_that_is_allowed(tmp_path):
    sets_an_attribute = b"cfractions\nFraction\nN}Vchanged\nI1\ns\x86b."
    (tmp_path / ".metadata").write_bytes(sets_an_attribute)
    with pytest.raises(opweave.OpweaveError, match="it would change <class 'fractions"):
        number_in(tmp_path)


def test_metadata_cannot_name_a_file_outside_its_folder(tmp_path):
    Run(1).save_plainly(tmp_path)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    for place in metadata.storage_data.values():
        place.relative_path = f"../{place.relative_path}"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(opweave.OpweaveError, match="outside the folder"):
        number_in(tmp_path / "inner")


@dataclass
class Phase:
    name: str


def test_a_class_of_the_users_is_saved_with_a_warning_and_loaded_once_it_is_trusted(tmp_path):
    run, resumed = Run(1), Run(2)
    run.optimizer.param_groups[0]["phase"] = Phase("warm-up")
    with pytest.warns(opweave.OpweaveWarning, match=r"is saved, but .*add_safe_globals\(\[Phase\]\)"):
        run.save(tmp_path)
    with pytest.raises(opweave.OpweaveError, match=r"add_safe_globals\(\[Phase\]\)"):
        resumed.load(tmp_path)
    with torch.serialization.safe_globals([Phase]):
        resumed.load(tmp_path)
    assert resumed.optimizer.param_groups[0]["phase"] == Phase("warm-up")


@pytest.mark.parametrize("protocol", ["memory", "file"])
def test_a_url_works_with_plain_pytorch_both_ways_and_makes_no_local_folder(protocol, tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    url = f"{protocol}://{tmp_path}/runs"
    Run(1).save(f"{url}/ours/")
    weights = get_model_state_dict(Run(0).model)
    dcp.load({"model": weights}, checkpoint_id=f"{url}/ours")
    assert all((value == 1).all() for value in weights.values())
    Run(2).save_plainly(f"{url}/plain")
    assert (number_in(f"{url}/ours"), number_in(f"{url}/plain")) == (1, 2)
    with pytest.raises(opweave.OpweaveError, match="no such folder"):
        number_in(f"{url}/none")
    assert not os.listdir()
    fsspec.filesystem(protocol).rm(url, recursive=True)


@pytest.mark.parametrize(
    ("url", "message"),
    [("no-such-protocol://bucket/run", "Protocol not known"), (Path("memory://bucket/run"), "URL as a string")],
)
def test_a_url_that_cannot_be_opened_makes_no_local_folder(url, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(opweave.OpweaveError, match=message):
        Run(1).save(url)
    assert not os.listdir()
