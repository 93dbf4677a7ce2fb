"""A table follows the loop that it is in, as `nn.EmbeddingBag` does: optimizers, scalers, clipping and trainers."""

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.utils import clip_grad_value_

import partitioner
from partitioner.nn import TieredEmbeddingBag
from support import jobs

ROWS, WIDTH, RATE = 40, 8, 0.1
KEYS = torch.randint(ROWS, (64, 3), generator=torch.Generator().manual_seed(0))
EVERY = torch.arange(ROWS)[:, None]
pytestmark = pytest.mark.filterwarnings("error:a TieredEmbeddingBag is not")


class Net(nn.Module):
    """Its table is ours, or PyTorch's with the same first rows."""

    def __init__(self, ours, **options):
        super().__init__()
        table = TieredEmbeddingBag(WIDTH, optimizer="sgd", lr=RATE, ram_budget=600, **options)
        self.table = table if ours else nn.EmbeddingBag.from_pretrained(table(EVERY).detach(), freeze=False)
        torch.manual_seed(0)
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, keys, labels=None):
        return {"loss": functional.cross_entropy(self.head(self.table(keys)).float(), keys[:, 0] % 2)}

    def outcome(self):
        with torch.no_grad():
            return self.table(EVERY.to(self.head.weight.device)).cpu(), self.head.weight.cpu().clone()


def loss_of(net, keys):
    return net(keys)["loss"]


def plain(net, optimizer, keys, **_):
    loss_of(net, keys).backward()
    optimizer.step()
    optimizer.zero_grad()


def accumulating(net, optimizer, keys, **_):
    for part in keys.chunk(2):
        (loss_of(net, part) + loss_of(net, keys[:3])).backward()
    optimizer.step()
    net.table.zero_grad(set_to_none=False)
    net.zero_grad(set_to_none=False)


def discarding(net, optimizer, keys, **_):
    for zero in (net.zero_grad, optimizer.zero_grad, lambda: optimizer.zero_grad(set_to_none=False)):
        loss_of(net, keys.flip(1)).backward()
        zero()
    plain(net, optimizer, keys)


def with_a_closure(net, optimizer, keys, **_):
    optimizer.step(lambda: (optimizer.zero_grad(), loss_of(net, keys).backward())[1])


def scheduled(net, optimizer, keys, scheduler, **_):
    plain(net, optimizer, keys)
    scheduler.step()


def scheduled_by_hand(net, optimizer, keys, **_):
    optimizer.param_groups[0]["lr"] *= 0.7
    plain(net, optimizer, keys)


def clipping_values(net, optimizer, keys, **_):
    for part in keys.chunk(2):
        loss_of(net, part).backward()
    clip_grad_value_(net.parameters(), 0.01)
    optimizer.step()
    optimizer.zero_grad()


def looking_first(net, optimizer, keys, **_):
    torch.autograd.grad(loss_of(net, keys), list(net.parameters()))
    plain(net, optimizer, keys)


def clipping(net, optimizer, keys, **_):
    """The table's gradient does not count in the norm."""
    loss_of(net, keys).backward()
    if isinstance(net.table, TieredEmbeddingBag):
        nn.utils.clip_grad_norm_(net.parameters(), 0.05)
    else:
        norm = nn.utils.get_total_norm([param.grad for param in net.head.parameters()])
        nn.utils.clip_grads_with_norm_(net.parameters(), 0.05, norm)
    optimizer.step()
    optimizer.zero_grad()


def scaled(net, optimizer, keys, scaler, by_hand=False, **_):
    with torch.autocast(keys.device.type, torch.float16):
        loss = loss_of(net, keys)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    if by_hand and isinstance(net.table, TieredEmbeddingBag):
        net.table.step(1 / scaler.get_scale())
    scaler.update()
    optimizer.zero_grad()


def scaled_by_hand(*args, **kwargs):
    scaled(*args, by_hand=True, **kwargs)


def frozen_for_a_while(net, optimizer, keys, **_):
    for trains in (False, True):
        net.requires_grad_(trains).head.requires_grad_(True)
        plain(net, optimizer, keys)


LOOPS = plain, accumulating, discarding, with_a_closure, scheduled, clipping, scaled, scaled_by_hand, frozen_for_a_while
LOOPS += scheduled_by_hand, clipping_values, looking_first


def trained(target, loop, ours, form=None, fused=False):
    net = target.model(Net(ours))
    optimizer = torch.optim.SGD(net.parameters(), RATE, fused=fused)
    helpers = {"scaler": torch.amp.GradScaler(target.device.type, init_scale=2.0**20)}
    if loop is scheduled:
        helpers["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    net = target.compile(net) if form == "model" else net
    step = target.compile(loop) if form == "step" else loop
    for keys in KEYS.to(target.device).chunk(8):
        step(net, optimizer, keys, **helpers)
    assert loop not in (scaled, scaled_by_hand) or 2**13 <= helpers["scaler"].get_scale() < 2**20
    return net.outcome()


@pytest.mark.parametrize("form", [None, "step", "model"])
@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_it_trains_as_an_embedding_bag_does(cpu, loop, form):
    torch.testing.assert_close(trained(cpu, loop, True, form), trained(cpu, loop, False), rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("loop", [clipping, scaled])
def test_on_a_gpu(cuda, loop):
    torch.testing.assert_close(trained(cuda, loop, True, "step"), trained(cuda, loop, False), rtol=1e-3, atol=1e-4)


def test_a_fused_optimizer_unscales_and_skips_for_it(cpu):
    torch.testing.assert_close(*(trained(cpu, scaled, ours, fused=True) for ours in (True, False)))


@pytest.mark.parametrize("how", ["factor", "scaler"])
def test_a_table_that_is_its_own_optimizer_skips_what_the_scaler_skips(cpu, how):
    net, scaler = Net(True), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer = torch.optim.SGD(net.head.parameters(), RATE)
    for keys in KEYS.chunk(8):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(net, keys)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        if how == "factor":
            net.zero_grad()  # after a step, that spares the table's gradients
            net.table.step(1 / scaler.get_scale())
        else:
            scaler.step(net.table)
            net.zero_grad()
        scaler.update()
    torch.testing.assert_close(net.outcome(), trained(cpu, scaled, False))


def test_gradients_that_are_not_finite_leave_the_rows_whole():
    net = Net(True).bfloat16().float()
    before = net.outcome()[0]
    (loss_of(net, KEYS) * torch.inf).backward()
    with pytest.warns(UserWarning, match="not finite"):
        net.table.step()
    assert torch.equal(net.outcome()[0], before)


@pytest.mark.parametrize("how", ["added", "assigned"])
def test_a_gradient_that_the_rows_cannot_follow_is_refused(how):
    net = Net(True)
    if how == "added":
        loss_of(net, KEYS).backward()
    grads = torch.autograd.grad(loss_of(net, KEYS), list(net.parameters()))
    for param, grad in zip(net.parameters(), grads, strict=True):
        param.grad = grad if how == "assigned" else param.grad + 1e-6
    torch.optim.SGD(net.parameters(), RATE).step()
    with pytest.raises(partitioner.UnsupportedError, match="set or added to"):
        net(KEYS)


def test_an_update_or_an_average_by_hand_does_not_pass_in_silence():
    net = Net(True)
    averaged = torch.optim.swa_utils.AveragedModel(net)
    loss_of(net, KEYS).backward()
    for param in net.parameters():
        param.data -= RATE * param.grad
    with pytest.warns(UserWarning, match="not being trained"):
        net(KEYS)
    averaged.update_parameters(net)
    with pytest.raises(partitioner.UnsupportedError, match="average of weights"):
        averaged(KEYS)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_cast_model_trains(dtype):
    nets = Net(True).to(dtype), Net(False).to(dtype)
    for net in nets:
        plain(net, torch.optim.SGD(net.parameters(), RATE), KEYS)
    torch.testing.assert_close(*(net.outcome() for net in nets), rtol=0, atol=1e-6 if dtype is torch.float64 else 5e-3)


class Pretrained(transformers.PreTrainedModel):
    config_class = transformers.PreTrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.net = Net(True)
        self.post_init()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("how", ["from_pretrained", "shards", "place", "place plain", "distributed"])
def test_other_savers_and_loaders_carry_the_rows(tmp_path, how):
    model, other = (Pretrained(transformers.PreTrainedConfig()) for _ in range(2))
    plain(model.net, torch.optim.SGD(model.parameters(), RATE), KEYS)
    model.save_pretrained(tmp_path, max_shard_size=50)
    if how == "from_pretrained":
        other = Pretrained.from_pretrained(tmp_path)
    elif how == "shards":
        transformers.trainer_utils.load_sharded_checkpoint(other, tmp_path, strict=False)
    elif how == "distributed":
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / "dcp", no_dist=True)
        dcp.load(state := other.state_dict(), checkpoint_id=tmp_path / "dcp", no_dist=True)
        other.load_state_dict(state)
    else:
        build = (lambda: Pretrained(model.config)) if how == "place" else lambda: nn.ModuleDict({"net": Net(True)})
        other = partitioner.place(build, "virtual", weights=tmp_path)
    torch.testing.assert_close(other.net.outcome(), model.net.outcome())
    entry = other.net.table.state_dict()["_extra_state"]
    keys, weights = entry["keys"], entry["rows"]
    assert torch.equal(keys, KEYS.unique()) and torch.equal(weights, model.net.outcome()[0][keys])


def under_hugging_face(net, folder, wrap, steps=6, resume=None, batch=8, **options):
    settings = {"learning_rate": RATE, "optim": "sgd", "max_grad_norm": 0, "warmup_steps": 2, "save_steps": 3}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "logging_strategy": "no"}
    args = transformers.TrainingArguments(
        folder, max_steps=steps, per_device_train_batch_size=batch, **settings, **quiet, **options
    )
    data = [{"keys": keys, "labels": 0} for keys in KEYS]
    trainer = wrap(transformers.Trainer(net, args, train_dataset=data))
    trainer.train(resume_from_checkpoint=resume and str(folder / "checkpoint-3"))
    return net.outcome()


class Lit(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, keys):
        return loss_of(self.net, keys)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


def under_lightning(net, folder, wrap, resume=None):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = wrap(lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[saver], **quiet))
    trainer.fit(Lit(net), torch.utils.data.DataLoader(KEYS, 16), ckpt_path=resume and folder / "epoch=0.ckpt")
    return net.outcome()


@pytest.mark.slow
@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize("train", [under_hugging_face, under_lightning])
def test_it_trains_saves_and_resumes_under_a_trainer(tmp_path, train, attached):
    def wrap(trainer):
        return partitioner.attach(trainer, budget="1MiB", device="virtual") if attached else trainer

    wanted = train(Net(False), tmp_path / "eager", lambda trainer: trainer)
    for resume in (None, True):
        torch.testing.assert_close(train(Net(True), tmp_path / "ours", wrap, resume=resume), wanted)


def in_each_process(layout, folder):
    def wrap(trainer):
        return partitioner.attach(trainer, device="virtual", layout=layout)

    options = {"batch": 4, "ddp_backend": "gloo"}
    torch.distributed.init_process_group("gloo")
    runs = (under_hugging_face(Net(True, layout=layout), folder, wrap, resume=again, **options) for again in (None, 1))
    return [[tensor.tolist() for tensor in outcome] for outcome in runs]


@pytest.mark.slow
def test_a_shared_table_under_hugging_faces_trainer(tmp_path):
    wanted = under_hugging_face(Net(False), tmp_path / "eager", lambda trainer: trainer)
    for outcome in jobs.run(partitioner.Layout(data=2), in_each_process, tmp_path / "ours", ACCELERATE_USE_CPU=1)[0]:
        torch.testing.assert_close(tuple(map(torch.tensor, outcome)), wanted)
