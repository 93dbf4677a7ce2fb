"""Whatever happens around a save or a load, the last good checkpoint loads whole, or the damage is named."""

import builtins
import errno
import io
import itertools
import os
import pickle
import random
import shutil
import threading

import pytest
import torch
from torch import nn

import partitioner
from partitioner import checkpoint
from partitioner.checkpoint import tensors
from stored import make
from support import TESTS

STORED = TESTS / "stored"


def save(folder, done, with_table=False):
    extra = {"table": make.table(done)} if with_table else {}
    checkpoint.save(folder, weights=[torch.full((40, 40), float(done)) for _ in range(2)], done=done, **extra)


def loaded(folder, with_table=False):
    """Which save the folder holds, all of it."""
    extra = {"table": make.table(0)} if with_table else {}
    found = checkpoint.load(folder, **extra)
    assert all((weight == found["done"]).all() for weight in found["weights"])
    if with_table:
        assert torch.equal(extra["table"](make.KEYS), make.table(found["done"])(make.KEYS))
    return found["done"]


def everything(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_only_our_own_files_are_deleted(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "results.csv").touch()
    with pytest.raises(ValueError, match="holds other files"):
        save(tmp_path, 1)
    assert everything(tmp_path) == ["1", "1/results.csv"]
    save(run := tmp_path / "run", 1)
    (run / "2").mkdir()
    theirs = [run / "1" / "notes.txt", run / "2" / "items.pt"]
    for path in theirs:
        path.touch()
    for done in (2, 3):
        save(run, done)
    assert all(path.exists() for path in theirs) and loaded(run) == 3
    assert sorted(os.listdir(run)) == ["1", "2", "4", "latest.json", "lock"] and os.listdir(run / "1") == ["notes.txt"]


def test_a_folder_that_only_looks_like_a_checkpoint_is_kept(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "items.pt").touch()
    save(tmp_path, 2)
    assert (tmp_path / "1" / "items.pt").exists() and loaded(tmp_path) == 2


def test_a_checkpoint_of_format_1_is_replaced_by_the_next(tmp_path):
    save(run := shutil.copytree(STORED / "checkpoint-1", tmp_path / "run"), 2)
    assert sorted(os.listdir(run)) == ["2", "latest.json", "lock"] and loaded(run) == 2


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_that_has_lost_its_index_is_still_found(tmp_path, version):
    (shutil.copytree(STORED / f"checkpoint-{version}", tmp_path / "run") / "latest.json").unlink()
    assert checkpoint.load(tmp_path / "run")["step"] == 1


def test_savers_take_turns_and_readers_wait(tmp_path, monkeypatch):
    save(tmp_path, 1)
    resolve, seen = tensors.SavePlanner.resolve_data, []
    others = [
        threading.Thread(target=save, args=(tmp_path, 3)),
        threading.Thread(target=lambda: seen.append(loaded(tmp_path))),
    ]

    def meanwhile(*args):
        for other in (other for other in others if other.ident is None):
            other.start()
            other.join(0.3)
            assert other.is_alive()
        return resolve(*args)

    monkeypatch.setattr(tensors.SavePlanner, "resolve_data", meanwhile)
    save(tmp_path, 2)
    for other in others:
        other.join()
    assert seen in ([2], [3]) and loaded(tmp_path) == 3


def test_a_handler_may_save_in_the_middle_of_a_save(tmp_path, monkeypatch):
    resolve, inner = tensors.SavePlanner.resolve_data, [lambda: (save(tmp_path, 2), loaded(tmp_path))]
    monkeypatch.setattr(tensors.SavePlanner, "resolve_data", lambda *args: (inner and inner.pop()(), resolve(*args))[1])
    save(tmp_path, 1)
    assert loaded(tmp_path) == 1 and len(os.listdir(tmp_path)) == 3


class Faults:
    """Makes the call with some number fail, among all that write, flush, rename or make a folder."""

    def __init__(self, patch, root, number, error):
        self.calls, self.number, self.error, self.struck = itertools.count(), number, error, False
        faults, real_open = self, io.open

        class File(io.FileIO):
            def write(self, data):
                if len(data) and faults.is_due():
                    data, middle = bytes(data), len(data) // 2
                    if error == "flips a bit":
                        return super().write(data[:middle] + bytes([data[middle] ^ 4]) + data[middle + 1 :])
                    super().write(data[:middle])
                    if error == "loses half":
                        return len(data)
                    raise error
                return super().write(data)

        def opened(path, mode="r", *args, **kwargs):
            ours = mode == "wb" and str(path).startswith(str(root))
            return File(path, mode) if ours else real_open(path, mode, *args, **kwargs)

        for module in (io, builtins):
            patch.setattr(module, "open", opened)
        for name in () if isinstance(error, str) else ("fsync", "replace", "rename", "mkdir"):
            patch.setattr(os, name, self.failing(getattr(os, name), root))

    def is_due(self):
        due = next(self.calls) == self.number
        self.struck |= due
        return due

    def failing(self, call, root):
        def gate(first, *args, **kwargs):
            new = isinstance(first, int) or (str(first).startswith(str(root)) and not os.path.isdir(first))
            if new and self.is_due():
                raise self.error
            return call(first, *args, **kwargs)

        return gate


@pytest.mark.slow
@pytest.mark.parametrize(
    "error",
    [OSError(errno.ENOSPC, "full"), KeyboardInterrupt(), "flips a bit", "loses half"],
    ids=repr,
)
def test_each_write_of_a_save_fails_in_turn(tmp_path, monkeypatch, error):
    tables = {done: make.table(done) for done in range(3)}
    monkeypatch.setattr(make, "table", lambda done, table=make.table: tables[done] if done else table(0))
    save(tmp_path / "good", 1, with_table=True)
    for number in itertools.count():
        run = shutil.copytree(tmp_path / "good", tmp_path / str(number))
        with monkeypatch.context() as patch:
            faults = Faults(patch, run, number, error)
            try:
                save(run, 2, with_table=True)
            except (OSError, KeyboardInterrupt) as raised:
                assert isinstance(raised, KeyboardInterrupt) == isinstance(error, KeyboardInterrupt)
                cause = "does not hold what was written" if isinstance(error, str) else "No space"
                assert isinstance(error, KeyboardInterrupt) or (cause in str(raised) and raised.errno in (5, 28))
            else:
                assert not faults.struck
                break
        assert loaded(run, with_table=True) in (1, 2)
        assert len(everything(run)) == len(everything(tmp_path / "good"))
    assert number > 20 and loaded(run, with_table=True) == 2


class ReadFaults:
    """Harms the read with some number, among all of a folder's files."""

    def __init__(self, patch, root, number, harm):
        self.struck, calls, faults, real_open = False, itertools.count(), self, io.open

        class File(io.FileIO):
            ended = False

            def readinto(self, buffer):
                count = 0 if self.ended else super().readinto(buffer)
                if count and next(calls) == number:
                    faults.struck = True
                    if harm == "fails":
                        raise OSError(errno.EIO, "Input/output error")
                    self.ended = harm == "ends"
                    buffer[count // 2] ^= 4
                    return count // 2 if self.ended else count
                return count

            read, readall = io.RawIOBase.read, io.RawIOBase.readall

        def opened(path, mode="r", *args, **kwargs):
            ours = mode == "rb" and str(path).startswith(str(root))
            return io.BufferedReader(File(path)) if ours else real_open(path, mode, *args, **kwargs)

        for module in (io, builtins):
            patch.setattr(module, "open", opened)


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["fails", "ends", "flips a bit"])
def test_each_read_of_a_load_is_harmed_in_turn(tmp_path, monkeypatch, harm):
    save(tmp_path, 1, with_table=True)
    wanted, rows = checkpoint.load(tmp_path, table=(table := make.table(0))), make.table(1).state_dict()["_extra_state"]
    before = make.table(2).state_dict()
    for number in itertools.count():
        table.load_state_dict(before)
        with monkeypatch.context() as patch:
            faults = ReadFaults(patch, tmp_path, number, harm)
            try:
                found = checkpoint.load(tmp_path, table=table)
            except (ValueError, OSError) as error:
                assert faults.struck and str(tmp_path) in str(error)
                assert torch.equal(table.state_dict()["_extra_state"], before["_extra_state"])
                continue
        torch.testing.assert_close((found, table.state_dict()["_extra_state"]), (wanted, rows), rtol=0, atol=0)
        if not faults.struck:
            break
    assert number > 8


@pytest.mark.parametrize("harm", ["removed", "shortened", "flipped"])
def test_each_file_is_damaged_in_turn(tmp_path, harm):
    save(good := tmp_path / "good", 1, with_table=True)
    rng = random.Random(0)
    for number, name in enumerate(name for name in everything(good) * 3 if (good / name).is_file()):
        path = shutil.copytree(good, run := tmp_path / str(number)) / name
        data = bytearray(path.read_bytes())
        if harm == "removed":
            path.unlink()
        elif data:
            position = rng.randrange(len(data))
            data[position:] = b"" if harm == "shortened" else bytes([data[position] ^ 1]) + data[position + 1 :]
            path.write_bytes(data)
        try:
            assert loaded(run, with_table=True) == 1
        except ValueError as error:
            assert str(run) in str(error)
        else:
            assert path.name in ("lock", "begun", "latest.json")


def test_an_index_runs_no_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "marker"),)

    (shutil.copytree(STORED / "checkpoint-1", tmp_path / "run") / "1/.metadata").write_bytes(pickle.dumps(Marker()))
    with pytest.raises(ValueError, match="mkdir"):
        checkpoint.load(tmp_path / "run")
    assert not (tmp_path / "marker").exists()


def test_what_was_private_stays_private(tmp_path):
    model = nn.Linear(2, 2)
    checkpoint.save(run := tmp_path / "run", model=model)
    (run / "1").chmod(0o700)
    checkpoint.save(run, model=model)
    step = partitioner.compile(lambda: model(torch.ones(2)), device="virtual")
    step()
    for name, write in (("model.pt", lambda file: checkpoint.export(run, file)), ("plan.json", step.plan.save)):
        (file := tmp_path / name).touch(0o600)
        write(file)
        assert file.stat().st_size and file.stat().st_mode & 0o777 == 0o600
    assert (run / "2").stat().st_mode & 0o777 == 0o700
