"""A loss that the user's loop computes from a compiled model's logits is a part of the plan."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import partitioner
from partitioner.driver.execute import lingering
from support import assert_same, on_cpu, steps_of

ROWS, LENGTH, CLASSES = 4, 64, 500
LOGITS_BYTES = ROWS * LENGTH * CLASSES * 4


@pytest.fixture(autouse=True)
def small_results(monkeypatch, small_pieces):
    monkeypatch.setattr(lingering, "MIN_LINGERING_BYTES", 4096)


def language_model():
    return nn.Sequential(nn.Embedding(CLASSES, 8), nn.Dropout(0.1), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, CLASSES))


def plain(logits, tokens, teacher):
    return F.cross_entropy(logits.view(-1, CLASSES), tokens.view(-1))


def shifted(logits, tokens, teacher):
    return F.cross_entropy(logits[:, :-1].contiguous().double().view(-1, CLASSES), tokens[:, 1:].flatten())


def gathered(logits, tokens, teacher):
    return -(logits / 2).log_softmax(-1).gather(-1, tokens.unsqueeze(-1)).mean()


def distilled(logits, tokens, teacher):
    with torch.no_grad():
        theirs = teacher(tokens).softmax(-1)
    return F.kl_div(logits.log_softmax(-1), theirs, reduction="batchmean")


def train(target, loss_of, budget=None, keep=False):
    torch.manual_seed(0)
    model, teacher = (target.model(language_model()) for _ in range(2))
    for one in (model, teacher) if budget else ():
        target.compile(one, budget)
    optimizer, seen = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3), []
    tokens = torch.empty(ROWS, LENGTH, dtype=torch.long, device=target.device)
    for _ in range(4):
        logits = model(tokens.copy_(torch.randint(CLASSES, tokens.shape)))
        loss = loss_of(logits, tokens, teacher)
        if not keep:
            del logits
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += [loss.item(), logits[0, 0, :3].tolist() if keep else 0]
    return model, on_cpu((seen, model.state_dict()))


@pytest.mark.parametrize("loss", [plain, shifted, gathered, distilled])
def test_the_logits_are_never_whole(target, loss, monkeypatch):
    budget = target.fixed_bytes() + LOGITS_BYTES // 2
    if target.name == "cuda":  # most of that is the libraries' workspaces
        monkeypatch.setattr(lingering, "LINGERING_SHARE", 8 * budget // LOGITS_BYTES)
    model, got = train(target, loss, budget)
    torch.testing.assert_close(got, train(target, loss)[1], rtol=1e-4, atol=1e-5)
    target.check_peak(model, budget)
    assert model.stats.bytes_to_host < LOGITS_BYTES / 2


def test_logits_that_are_kept_past_the_update_are_those_of_the_old_weights(cpu):
    model, got = train(cpu, plain, LOGITS_BYTES // 2, keep=True)
    torch.testing.assert_close(got, train(cpu, plain, keep=True)[1], rtol=1e-4, atol=1e-5)
    cpu.check_peak(model, LOGITS_BYTES // 2)


def written(logits, tokens):
    logits[..., 0] = -5
    return plain(logits.div_(2), tokens, None)


def hooked(logits, tokens):
    logits.register_hook(lambda grad: grad * 2)
    return plain(logits, tokens, None)


def stale_labels(logits, tokens):
    labels = torch.ones(ROWS, LENGTH, 1)
    scaled = logits + labels
    labels.zero_()
    return scaled.logsumexp(-1).mean()


def through_its_pointer(logits, tokens):
    assert isinstance(logits.data_ptr(), int) and type(logits) is torch.Tensor
    return plain(logits, tokens, None)


def through_a_clone(logits, tokens):
    copy = logits.clone()
    assert type(copy) is torch.Tensor
    return plain(copy, tokens, None)


def as_an_array(logits, tokens):
    return plain(logits, tokens, None) * float(logits.detach().numpy().max())


@pytest.mark.parametrize("use", [written, hooked, stale_labels, through_its_pointer, through_a_clone, as_an_array])
def test_a_large_result_behaves_as_a_plain_one(cpu, use):
    loss = lambda logits, tokens, _: use(logits, tokens)  # noqa: E731
    assert_same(train(cpu, loss, 6 * LOGITS_BYTES)[1], train(cpu, loss)[1], exact=False)


def test_a_wrong_index_raises_where_it_is_used(cpu):
    model, tokens = cpu.compile(language_model()), torch.randint(CLASSES, (ROWS, LENGTH))
    logits = model(tokens)
    with pytest.raises(RuntimeError, match="out of bounds"):
        logits.gather(-1, torch.full(logits.shape, CLASSES))
    with pytest.raises(IndexError):
        model[0](tokens + CLASSES)


def test_evaluation_runs_its_loss_in_chunks_too(cpu):
    model, batches = language_model().eval(), torch.randint(CLASSES, (3, ROWS, LENGTH))
    with torch.no_grad():
        want = [plain(model(tokens), tokens, None) for tokens in batches]
        cpu.compile(model, LOGITS_BYTES // 2)
        assert_same([plain(model(tokens), tokens, None) for tokens in batches], want, exact=False)
    cpu.check_peak(model, LOGITS_BYTES // 2)


def test_a_models_dry_run_plans_its_loss_and_its_update(cpu):
    model, tokens = cpu.compile(language_model(), LOGITS_BYTES // 2), torch.randint(CLASSES, (ROWS, LENGTH))
    optimizer = torch.optim.AdamW(model.parameters())
    plan = model.dry_run(tokens, loss=lambda logits: plain(logits, tokens, None), optimizer=optimizer)
    assert plan.peak_bytes <= LOGITS_BYTES // 2 and any(step.op.facts.update for step in steps_of(plan))
    assert not optimizer.state and all(param.grad is None for param in model.parameters())
    with pytest.raises(partitioner.BudgetError):
        model.dry_run(tokens.repeat(100, 1))
