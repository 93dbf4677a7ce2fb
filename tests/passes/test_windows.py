"""Stretches of ops, a window of rows at a time: eager's results, in a room and a schedule that no length enlarges."""

import dataclasses
import functools
import itertools
import logging

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import partitioner
from partitioner.passes.ir.op_table import Tiles
from partitioner.passes.ir.program import Step
from partitioner.passes.rewrites import triangles
from partitioner.passes.schedule.instructions import Action, Move
from partitioner.passes.schedule.verify import ScheduleError, verify
from partitioner.passes.solver import search
from partitioner.runtime.backends.virtual import VirtualDevice
from partitioner.runtime.spec.boxes import is_gathered
from support import assert_same, on_cpu, slow, steps_of

WIDTH, CLASSES = 32, 96


@pytest.fixture
def in_windows(small_pieces, monkeypatch):
    """Whatever else would be faster."""
    monkeypatch.setattr(search, "MAX_TILES_SEARCHED", -1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.rms = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.qkv, self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 96), nn.Linear(96, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        turns = torch.arange(x.shape[1], device=x.device)[:, None] * 0.01
        q = q * turns.cos().to(q.dtype) + torch.cat([-q[..., 8:], q[..., :8]], -1) * turns.sin().to(q.dtype)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.down(F.gelu(self.up(self.rms(x))).mul_(0.5))


def language_model(layers=2):
    model = nn.Sequential(nn.Embedding(CLASSES, WIDTH), *(Layer() for _ in range(layers)), nn.Linear(WIDTH, CLASSES))
    model[-1].weight = model[0].weight
    nn.init.normal_(model[0].weight, std=0.1)
    return model


def train(target, wrap, shape=(2, 1001), accumulate=1, sync=False, autocast=False, calls=3):
    """The inputs and the labels are slices of one plain tensor."""
    torch.manual_seed(0)
    model = target.model(language_model())
    optimizer = torch.optim.SGD(model.parameters(), 0.5)

    def step(ids):
        for _ in range(accumulate):
            with torch.autocast(target.device.type, torch.bfloat16, autocast):
                loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1).float(), ids[:, 1:].flatten())
            assert not sync or loss.item() > 0
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    step = wrap(step)
    losses = [step(torch.randint(CLASSES, (shape[0], shape[1] + 1)).to(target.device)) for _ in range(calls)]
    return step, on_cpu([*losses, *model.parameters()])


def programs(plan):
    return [part.compiled.schedule.program for part in plan.parts]


def check(target, room=400 << 10, tolerance=2e-4, options=None, **case):
    if target.device.type == "other":
        pytest.skip("it has no fused attention, and the plain one needs all of the keys at once")
    budget = target.fixed_bytes() + room
    _, want = train(target, lambda step: step, **case)
    step, got = train(target, lambda step: target.compile(step, budget, **options or {}), **case)
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)
    target.check_peak(step, budget)
    assert any(len(stretch) > 10 for program in programs(step.plan) for stretch in program.stretches)
    assert any(s.op.trips > 1 for s in steps_of(step.plan))
    return step


CASES = {
    "a long sequence": {"shape": (1, 2048)},
    "two of an odd length": {},
    "a large batch": {"shape": (130, 16)},
    "accumulation": {"accumulate": 2, "calls": 2},
    "a sync before backward": {"sync": True},
    "measured and verified": {"options": {"measure": True, "verify": True}, "calls": 2},
}


@pytest.mark.parametrize("case", [case if i < 3 else slow(case) for i, case in enumerate(CASES)])
def test_same_training(target, in_windows, case):
    check(target, **CASES[case])


@pytest.mark.gpu
def test_verify_says_that_it_cannot_run_cudas_attention_whole(cuda, in_windows):
    with pytest.warns(UserWarning, match="has not checked a schedule.*attention"):
        check(cuda, options={"verify": True}, calls=1)


def test_under_autocast(cpu, in_windows):
    check(cpu, tolerance=2e-2, autocast=True, calls=2)


@pytest.mark.slow
def test_through_the_disk(tiered, in_windows):
    check(tiered, calls=2)


@pytest.mark.slow
def test_after_running_out_of_memory_anywhere_the_step_goes_on(cpu, in_windows, monkeypatch, caplog):
    case = {"shape": (1, 1024), "accumulate": 2, "calls": 1}
    _, want = train(cpu, lambda step: step, **case)
    kernel, failing, launches = VirtualDevice.kernel, -1, itertools.count()

    def flaky(function, *args, **kwargs):
        if next(launches) == failing:
            raise torch.OutOfMemoryError
        return function(*args, **kwargs)

    monkeypatch.setattr(VirtualDevice, "kernel", lambda *op: functools.partial(flaky, kernel(*op)))
    train(cpu, lambda step: cpu.compile(step, 400 << 10), **case)
    total = next(launches)
    with caplog.at_level(logging.INFO, "partitioner"):
        for failing in range(total // 12, total, total // 6):  # noqa: B007
            launches = itertools.count()
            assert_same(train(cpu, lambda step: cpu.compile(step, 400 << 10), **case)[1], want, exact=False)
    assert caplog.text.count("ran out of memory") >= 4


LOSSES = {
    "mse": F.mse_loss,
    "mean": lambda h, t: (h - t).square().mean(),
    "summed huber": functools.partial(F.huber_loss, reduction="sum", delta=0.3),
    "weighted": lambda h, t: F.binary_cross_entropy(h.sigmoid(), t, t[0]) + F.smooth_l1_loss(h, t, beta=0.5),
    "logits": lambda h, t: F.binary_cross_entropy_with_logits(h, t, pos_weight=t[0]) + F.l1_loss(h, t),
}


@pytest.mark.parametrize("loss", [name if name == "mse" else slow(name) for name in LOSSES])
def test_a_loss_over_every_element_runs_in_less_than_its_operand(target, in_windows, loss):
    def run(wrap):
        torch.manual_seed(0)
        model, x = target.model(nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64))), torch.rand(2000, 2)

        def step(x):
            (value := LOSSES[loss](model(x), (x[:, :1] * x.new_ones(64)).cos())).backward()
            return value.detach()

        return on_cpu([wrap(step)(x.to(target.device)), *(p.grad for p in model.parameters())])

    got = run(lambda step: target.compile(step, target.fixed_bytes() + (300 << 10)))
    for mine, theirs in zip(got, run(lambda step: step), strict=True):
        torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=1e-4 * theirs.abs().max().item())


def wide_head(dtype=torch.float32):
    """A tied table that is larger than the room, and whose logits are larger still."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(2000, 128), nn.Tanh(), nn.Linear(128, 2000)).to(dtype)
    model[-1].weight = model[0].weight
    nn.init.normal_(model[0].weight, std=0.1)
    return model


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), slow(torch.bfloat16, 2e-2)])
def test_a_weight_that_does_not_fit_passes_through_each_window(target, in_windows, dtype, tolerance):
    def run(wrap):
        model = target.model(wide_head(dtype))
        ids = torch.randint(2000, (1501,)).to(target.device)
        step = wrap(lambda: F.cross_entropy(model(ids).float(), ids.flip(0)).backward())
        step(), step()  # the second adds to the first's gradients
        return step, on_cpu([p.grad for p in model.parameters()])

    budget = target.fixed_bytes() + (900 << 10)
    (_, want), (step, got) = run(lambda step: step), run(lambda step: target.compile(step, budget))
    for mine, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=tolerance, atol=tolerance * theirs.abs().max().item())
    target.check_peak(step, budget)
    assert any(s.op.trips > 1 and s.op.facts.tiles is Tiles.MATMUL for s in steps_of(step.plan))


def test_no_length_enlarges_the_schedule_of_a_weight_that_does_not_fit(in_windows):
    def count_steps(length):
        with torch.device("meta"):
            model = wide_head()
        ids = torch.ones(length, dtype=torch.long)
        step = partitioner.compile(
            lambda: F.cross_entropy(model(ids), ids).backward(), budget=ids.nbytes + (900 << 10), device="virtual"
        )
        (program,) = programs(step.dry_run())
        assert max(program.values[name].nbytes for s in program.steps for name in s.op.makes) == length * 128 * 4
        return len(program.steps)

    assert count_steps(1 << 15) < 1.5 * count_steps(1 << 13)


def dry_run(length, budget, samples=1):
    with torch.device("meta"):
        model = language_model()
    ids = torch.ones(samples, length, dtype=torch.long)

    def step():
        F.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()

    return partitioner.compile(step, budget=budget + ids.nbytes, device="virtual").dry_run()


def test_no_length_enlarges_the_schedule_or_makes_an_inner_value_whole(in_windows):
    short, long = (dry_run(length, 8 << 20) for length in (1 << 16, 1 << 19))
    assert len(steps_of(long)) < 1.2 * len(steps_of(short))
    (program,) = programs(long)
    largest = max(program.values[name].nbytes for s in program.steps for name in s.op.makes)
    assert largest == (1 << 19) * 3 * WIDTH * 4  # the queries, keys and values
    wide = {name for stretch in program.stretches for s in stretch if s.op.facts.name == "gelu" for name in s.op.makes}
    assert wide and wide.isdisjoint(name for s in program.steps for name in s.op.makes)


def test_the_verifier_refuses_a_loop_that_leaves_something_behind(in_windows):
    schedule = dry_run(1 << 14, 1 << 20).parts[0].compiled.schedule
    items, values = list(schedule.instructions), schedule.program.values
    frees = (i for i, item in enumerate(items) if type(item) is Move and item.action is Action.FREE)
    late = next(i for i in frees if values[items[i].value].trips > 1)
    close = next(i for i in range(late, len(items)) if type(items[i]) is Step and items[i].host)
    items.insert(close, items.pop(late))
    with pytest.raises(ScheduleError, match="next trip"):
        verify(dataclasses.replace(schedule, instructions=tuple(items)), 1 << 40)


def test_the_plan_counts_the_bytes_that_every_trip_moves(cpu, in_windows):
    step, _ = train(cpu, lambda step: cpu.compile(step, 400 << 10), calls=2)
    schedule = step.plan.parts[0].compiled.schedule
    fetched = (i.value for i in schedule.instructions if type(i) is Move and i.action is Action.FETCH)
    assert step.stats.bytes_to_device == sum(schedule.program.values[name].moved_bytes for name in fetched)


LLAMA_LIKE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA_LIKE |= {"num_key_value_heads": 2}
CONFIGS = {
    "llama": LLAMA_LIKE,
    "qwen2": LLAMA_LIKE,
    "mistral": LLAMA_LIKE | {"sliding_window": 2000},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "gemma2": LLAMA_LIKE | {"head_dim": 16, "num_hidden_layers": 1},
    "bloom": {"hidden_size": 64, "n_layer": 1, "n_head": 4},
    "phi3": LLAMA_LIKE | {"pad_token_id": 0, "num_hidden_layers": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "padded"), [("llama", False), ("qwen2", True), ("mistral", True), ("gpt2", False)])
def test_hugging_faces_models_train_in_less_than_one_layers_input(cpu, name, padded):
    check_in_less_than_one_input(cpu, name, padded, 8192)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma2", "bloom", "phi3"])
def test_so_do_written_out_attention_fused_projections_and_empty_slices(cpu, small_pieces, monkeypatch, name):
    monkeypatch.setattr(triangles, "MIN_SAVED_BYTES", 4096)
    check_in_less_than_one_input(cpu, name, True, 1024 if name == "phi3" else 512)


def check_in_less_than_one_input(cpu, name, padded, length):
    def run(wrap):
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(name, vocab_size=512, max_position_embeddings=length, **CONFIGS[name])
        model, ids = hf.AutoModelForCausalLM.from_config(config), torch.randint(512, (1, length))
        mask = (torch.arange(length) >= length // 5).long()[None] if padded else None

        def step():
            (loss := model(input_ids=ids, attention_mask=mask, labels=ids).loss).backward()
            return loss.detach()

        step = wrap(step)
        return step, on_cpu([step(), *(p.grad for p in model.parameters())])

    budget = length * 64 * 4 * 9 // 10
    (_, want), (step, got) = run(lambda step: step), run(lambda step: cpu.compile(step, budget))
    for mine, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=1e-4 * theirs.abs().max().item() + 1e-9)
    cpu.check_peak(step, budget)


def test_attention_in_a_plan_by_windows_has_no_head_gathered_on_its_way(in_windows):
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, use_cache=False, **LLAMA_LIKE))
    ids = torch.ones(1, 1 << 13, dtype=torch.long)
    plan = partitioner.compile(
        lambda: model(ids, labels=ids).loss.backward(), budget=4 << 20, device="virtual"
    ).dry_run()
    tiles = [(p, s.op) for p in programs(plan) for s in p.steps if s.op.facts.tiles is Tiles.ATTENTION]
    assert len(tiles) > 4 and all(op.argument("query").layout.shape[1] < 4 for _, op in tiles)
    boxes = [program.values[name].box for program, op in tiles for name in op.reads]
    assert not any(box and is_gathered(box) for box in boxes)


def streamed(width, layers):
    """A step with frozen weights, which no budget here holds."""
    with torch.device("meta"):
        blocks = ([nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)] for _ in range(layers))
        model = nn.Sequential(*(nn.Sequential(*block) for block in blocks))
    for name, param in model.named_parameters():
        param.requires_grad_(name.endswith("bias"))
    return lambda x: model(x).square().sum().backward()


def test_a_large_batch_fetches_each_weight_at_most_twice():
    x = torch.ones(64, 512, 512, device="meta")
    step = partitioner.compile(streamed(512, 3), budget=x.nbytes + (20 << 20), device="virtual")
    (part,) = step.dry_run(torch.ones_like(x, device="cpu")).parts
    program, items = part.compiled.schedule.program, part.compiled.schedule.instructions
    fetched = [i.value for i in items if type(i) is Move and i.action is Action.FETCH]
    weights = [name for name in fetched if program.values[name].weight and program.values[name].nbytes > 1 << 20]
    assert program.stretches and len(set(weights)) > 2
    assert max(weights.count(name) * program.values[name].trips for name in weights) <= 2


def test_tune_prefers_a_large_batch_to_streaming_the_weights_for_each_small_one():
    options = {"total_batch": 8, "budget": "256MiB", "hardware": "rtx4090"}
    assert partitioner.tune(streamed(2048, 3), lambda n: (torch.ones(n, 128, 2048),), **options).micro_batch == 8


RECURRENT = {
    "mamba": ({"state_size": 8}, 96, 512 << 10),
    "mamba2": ({"state_size": 8, "num_heads": 4, "head_dim": 32, "n_groups": 1, "chunk_size": 64}, 2048, 6 << 20),
    "qwen3_next": (
        LLAMA_LIKE
        | {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
        | {"linear_value_head_dim": 16},
        2048,
        6 << 20,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENT)
def test_linear_attention_and_state_spaces_train_inside_the_budget(cpu, name):
    settings, length, budget = RECURRENT[name]

    def run(wrap):
        torch.manual_seed(0)
        sizes = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "use_cache": False}
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **sizes | settings))
        ids = torch.randint(128, (1, length))
        step = wrap(lambda: model(ids, labels=ids).loss.backward())
        step()
        return step, on_cpu([p.grad for p in model.parameters()])

    (_, want), (step, got) = run(lambda step: step), run(lambda step: cpu.compile(step, budget))
    for mine, theirs in zip(got, want, strict=True):
        torch.testing.assert_close(mine, theirs, rtol=1e-4, atol=1e-4 * theirs.abs().max().item() + 1e-9)
    cpu.check_peak(step, budget)
    assert step.stats.bytes_to_device > budget
