"""`TieredEmbeddingBag` against a table of plain tensors, in one process and in several."""

import copy
import errno
import gc
import os
import pickle
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import partitioner
from partitioner import Layout, PeerError, UnsupportedError, checkpoint, saved_tables
from partitioner.nn import TieredEmbeddingBag
from partitioner.runtime.disk import mapped
from partitioner.runtime.tables import folders, store
from stored import make
from support import TESTS, jobs, run_python, tables
from support.tables import STEPS, batches, expected, outcome, tiered, training

STORED = TESTS / "stored" / "table-1"


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def run(table, wrap=lambda step: step, steps=STEPS):
    items, step = training(table)
    step, data = wrap(step), batches()
    return [step(data[i], data[(i + 1) % STEPS]).item() for i in range(steps)], outcome(items["model"])


@pytest.mark.parametrize("ram_budget", [1, tables.TINY, 20_000, "4MiB"])
@pytest.mark.parametrize(("optimizer", "mode"), [("adagrad", "mean"), ("adam", "sum"), ("sgd", "max")])
def test_whatever_its_cache_it_is_the_table_in_memory(optimizer, mode, ram_budget):
    table = tiered(optimizer, ram_budget, mode=mode)
    assert_close(run(table), expected(optimizer, mode))
    rates = table.hit_rates(reset=True)
    assert not any(table.hit_rates().values())
    assert sum(rates.values()) == pytest.approx(1) and rates["device"] > 0.1 and rates["new"] > 0
    assert (rates["disk"] > 0) == (ram_budget in (1, tables.TINY)) or ram_budget == 20_000


def test_under_compile_steps_share_plans_and_trials_change_nothing(cpu):
    table, data = tiered(), batches()
    items, step = training(table)
    compiled = cpu.compile(step, 60_000)
    assert "float32[" in compiled.dry_run(data[0], data[1]).explain("TieredEmbeddingBag.rows")
    partitioner.tune(step, lambda _: (data[0], data[1]), total_batch=1, device="virtual")
    assert not len(table.state_dict()["_extra_state"]["keys"])
    losses = [compiled(batch, batch).item() for batch in data]
    assert_close((losses, outcome(items["model"])), expected())
    cpu.check_peak(compiled, 60_000)
    assert "at tables.py:" in dict(compiled.plan.summary.rows)["syncs"]
    built = compiled.stats.plans_built
    for batch in data:
        compiled(batch + 1, batch)
    assert compiled.stats.plans_built == built


def test_a_batchs_rows_go_to_the_device_of_its_keys(target):
    step = target.compile(training(tiered(), target.model)[1])
    assert_close([step(batch, batch).item() for batch in batches().to(target.device)], expected()[0])


def test_a_step_that_is_undone_leaves_the_waiting_gradients_as_they_were(cpu):
    keys, (table, twin) = batches()[0], (tiered(), tiered())
    for each in (table, twin):
        each(keys).sum().backward()
    with pytest.raises(partitioner.BudgetError):
        cpu.compile(lambda: table(keys).square().sum().backward(), 1000)()
    cpu.compile(lambda: (table(keys).square().sum().backward(), table.step())).dry_run()
    for each in (table, twin):
        each.step()
    assert torch.equal(table(keys), twin(keys))


def test_in_a_compiled_model(cpu):
    model = cpu.compile(nn.Sequential(table := tiered("sgd", mode="sum"), nn.Identity()))
    keys = torch.tensor([[5, 5], [5, 7]])
    before = model(keys)
    before.sum().backward()
    table.step(grad_scale=2)
    assert_close((model(keys) - before).detach(), torch.tensor([[-0.6], [-0.4]]).expand(2, tables.WIDTH))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("forgotten", [False, True])
def test_a_table_that_nobody_steps_says_so_once(cpu, recwarn, forgotten, compiled):
    table, tower = tiered(), nn.Linear(tables.WIDTH, 1)
    optimizers = [torch.optim.SGD([param], 0.1) for param in tower.parameters()]

    def step(keys):
        for part in keys.chunk(2):
            tower(table(part)).sum().backward()
        for optimizer in optimizers if forgotten else [*optimizers, table]:
            optimizer.step()

    step = cpu.compile(step) if compiled else step
    for keys in batches(4):
        step(keys)
    assert sum("is not being trained" in str(warning.message) for warning in recwarn) == forgotten


def test_offsets_weights_and_kinds_of_key():
    table, keys = tiered(mode="sum"), torch.tensor([7, 9, 7, 2**31 - 1])
    rows, weights = table(keys[:, None]).detach(), torch.randn(4, requires_grad=True)
    bags = table(keys.int(), torch.tensor([0, 0, 3], dtype=torch.int32), weights)
    assert_close(bags, torch.stack([0 * rows[0], weights[:3] @ rows[:3], weights[3] * rows[3]]))
    assert_close(torch.autograd.grad(bags.sum(), weights)[0], rows.sum(1))
    assert torch.equal(table(torch.tensor([[2**64 - 1]], dtype=torch.uint64)), table(torch.tensor([[-1]])))
    assert not table(keys[:0], torch.tensor([0, 0])).any()
    many = TieredEmbeddingBag(64, init_scale=2)(torch.arange(2000)[:, None])
    assert (
        many.abs().max() < 2 and abs(many.std() - 2 / 3**0.5) < 0.01 and (many.T.corrcoef().triu(1).abs() < 0.11).all()
    )
    assert not torch.equal(tiered(seed=1)(keys[:, None]), rows)


@pytest.mark.parametrize("method", ["put", "get"])
def test_a_failing_disk_loses_no_update(monkeypatch, method):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    tables_ = tiered(), tiered()
    for table in tables_:
        table(batches()[0]).sum().backward()
    with monkeypatch.context() as patch:
        patch.setattr(store.Store, method, fail)
        tables_[0].step()
        with pytest.raises(OSError, match="No space"):
            tables_[0](batches()[1])
    tables_[1].step()
    assert torch.equal(*(table(batches()[0]) for table in tables_))


def test_a_block_that_cannot_be_read_stops_a_save(tmp_path):
    held = store.Store(64, tmp_path, 1 << 20)
    held.put(np.arange(2000), np.ones((2000, 64), np.float32))
    held.database().flush()
    [path] = tmp_path.rglob("*.sst")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))
    with pytest.raises(OSError, match="read a table's rows"):
        list(held.everything())


@pytest.mark.slow
def test_after_a_failed_write_it_goes_on_with_every_row(tmp_path):
    """A limit on files' sizes is the process's, so this has one of its own."""
    run_python(f"""
        import resource, numpy as np
        from pathlib import Path
        from partitioner.runtime.tables.store import Store

        held, limits = Store(64, Path({str(tmp_path)!r}), 1 << 20), resource.getrlimit(resource.RLIMIT_FSIZE)
        expected, failures, numbers = np.zeros(60_000, np.float32), 0, np.random.default_rng(0)
        for round_ in range(1, 61):
            keys = numbers.choice(len(expected), 3000, replace=False)
            if round_ % 15 == 10:
                resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
            while True:
                try:
                    held.put(keys, np.full((len(keys), 64), round_, np.float32))
                    break
                except OSError:
                    failures += 1
                    if failures % 3 == 0:
                        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            expected[keys] = round_
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        found = np.zeros_like(expected)
        for keys, rows in held.everything():
            found[keys] = rows[:, -1]
        assert failures >= 6 and (found == expected).all(), failures
    """)


def test_its_folder_goes_with_it_and_a_dead_processs_is_removed(tmp_path):
    (dead := tmp_path / f"{folders.PREFIX}of-another-container").mkdir()
    first, second = (tiered(spill_dir=tmp_path) for _ in range(2))
    assert len(list(tmp_path.iterdir())) == 2 and not dead.exists()
    del first, second
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_on_a_network_another_machines_folder_stays_until_it_has_long_been_idle(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "is_remote", lambda _: True)
    ours, recent, old = (tmp_path / f"{folders.PREFIX}{name}-x" for name in (folders.kernel_id(), "recent", "old"))
    for folder in (ours, recent, old):
        folder.mkdir()
    os.utime(old, (0, 0))
    tiered(spill_dir=tmp_path)
    assert [folder.exists() for folder in (ours, recent, old)] == [False, True, False]


def test_a_table_past_its_ram_is_copied_to_files_and_back(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_tables, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(mapped, "MIN_BYTES", 1000)
    table, keys = tiered("adam"), batches().unique()[:, None]
    run(table)
    assert mapped.is_a_file(table.state_dict()["_extra_state"].untyped_storage())
    safetensors.torch.save_file(table.state_dict(), tmp_path / "table.safetensors")
    (other := tiered("adam")).load_state_dict(safetensors.torch.load_file(tmp_path / "table.safetensors"))
    copies = other, copy.deepcopy(table), pickle.loads(pickle.dumps(table))
    before = table(keys)
    run(table)
    assert all(torch.equal(each(keys), before) for each in copies) and not torch.equal(table(keys), before)


def test_state_dicts_and_exports_carry_the_rows(tmp_path):
    table = tiered("adam")
    run(table, steps=2)
    torch.save(table.state_dict(), tmp_path / "plain.pt")
    checkpoint.save(tmp_path / "run", table=table)
    checkpoint.export(tmp_path / "run", tmp_path / "exported.pt", "table")
    want = run(table)
    for name in ("plain.pt", "exported.pt"):
        other = tiered("adam", "1MiB")
        run(other, steps=1)
        other.load_state_dict(torch.load(tmp_path / name, weights_only=True))
        torch.testing.assert_close(run(other), want, rtol=0, atol=0)
    with pytest.raises(ValueError, match="optimizer='adam' where this one has 'sgd'"):
        checkpoint.load(tmp_path / "run", table=tiered("sgd"))


def test_the_stored_sample_opens():
    table = make.table(0)
    checkpoint.load(STORED, table=table)
    assert_close(*(each(make.KEYS) for each in (make.stepped(table), make.table(3))))


@pytest.mark.parametrize("version", [1, 2])
def test_the_stored_state_dicts_open(version):
    """In format 1, an optimizer had no place for the table's probe."""
    saved, (model, optimizer) = torch.load(STORED.with_name(f"table-state-{version}.pt")), make.with_table(0)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    wanted, theirs = make.with_table(2)
    assert_close(model(make.KEYS), wanted(make.KEYS))
    assert_close(list(optimizer.state.values()), list(theirs.state.values()))
    assert optimizer.state.keys() == set(model[1].parameters())


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-20] + b"?" + data[-19:], lambda _: b""])
def test_damaged_rows_are_named_and_nothing_is_loaded(tmp_path, damage):
    path = shutil.copytree(STORED, tmp_path / "copy") / "1" / "rows-0.1"
    path.write_bytes(damage(path.read_bytes()))
    table = make.table(1)
    with pytest.raises(ValueError, match=r"rows-0\.1 is damaged"):
        checkpoint.load(tmp_path / "copy", table=table)
    assert torch.equal(table(make.KEYS), make.table(1)(make.KEYS))


@pytest.mark.parametrize(
    ("make_", "kind", "message"),
    [
        (lambda: tiered("adagard"), ValueError, "Did you mean 'adagrad'"),
        (lambda: TieredEmbeddingBag(0), ValueError, "embedding_dim must be 1 or more"),
        (lambda: tiered(ram_budget="4G"), ValueError, "ambiguous"),
        (lambda: tiered(lr=float("nan")), ValueError, "lr must be"),
        (lambda: tiered(betas=(0.9, 1)), ValueError, "less than 1"),
        (lambda: tiered(layout=Layout(data=2)), ValueError, "is for 2 processes"),
        (lambda: tiered(layout=Layout(servers=1)), ValueError, "nproc-per-node 2"),
        (lambda: partitioner.nn.serve(Layout()), ValueError, "where layout.is_server"),
        (lambda: tiered()(torch.ones(2, 2)), TypeError, "integers, not torch.float32"),
    ],
)
def test_bad_input(make_, kind, message):
    with pytest.raises(kind, match=message):
        make_()


def assert_trained(results, first=0):
    for began, got in filter(None, results):
        assert began == first
        assert_close(got, expected()[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [Layout(data=2, servers=1), Layout(shard=3), Layout(servers=2), Layout(pipeline=2)],
    ids=str,
)
def test_several_processes_train_as_one(layout):
    results = jobs.run(layout, tables.train)
    assert results.count(None) == layout.servers
    assert_trained(results)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fate", "layout", "then"),
    [("trainer", Layout(data=2), Layout()), ("server", Layout(data=2, servers=1), Layout(data=3, servers=2))],
    ids=str,
)
def test_after_a_kill_mid_save_it_resumes_with_another_number_of_shards(fate, layout, then, tmp_path):
    ends = jobs.outcomes(jobs.world_of(layout), tables.train, layout, tmp_path / "run", fate)
    assert ends.pop() is None and all(isinstance(end, PeerError) for end in ends)
    resumed = (
        [tables.train(then, tmp_path / "run")] if then == Layout() else jobs.run(then, tables.train, tmp_path / "run")
    )
    assert_trained(resumed, tables.FATAL_STEP)


def misuses(layout):
    with pytest.raises(UnsupportedError, match="a table of its own"):
        partitioner.compile(training(tiered())[1], device="virtual", layout=layout)(*batches()[:2])
    with pytest.raises(PeerError, match="different tables"):
        tiered(seed=jobs.rank(), layout=layout)
    pair = tiered(layout=layout), tiered(layout=layout)
    with pytest.raises(UnsupportedError, match=r"checkpoint\.save"):
        copy.deepcopy(pair[0])
    with pytest.raises(PeerError, match="look_up of table 1, look_up of table 2"):
        pair[jobs.rank()](batches()[0])
    assert torch.equal(pair[0](batches()[0]), tiered()(batches()[0]))


@pytest.mark.slow
def test_processes_must_use_their_tables_alike():
    jobs.run(Layout(data=2), misuses)
