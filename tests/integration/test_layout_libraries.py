"""Accelerate and Lightning under a layout, against one process on the joined batch."""

import pytest
import torch
from torch.utils.data import DataLoader

import partitioner
from partitioner import Layout
from support import jobs

accelerate, lightning = pytest.importorskip("accelerate"), pytest.importorskip("lightning")
pytestmark = pytest.mark.slow
LAYOUTS = [Layout(shard=2), Layout(pipeline=2)]


def start(parts):
    torch.manual_seed(0)
    return jobs.gpt2(), DataLoader(torch.randint(128, (16, 8)), 4 // parts)


def weights_of(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}


def with_accelerate(layout, folder):
    """It saves after two steps, takes two more, and then takes those again from what it saved."""
    parts, accelerator = layout.data_ranks if layout else 1, accelerate.Accelerator(cpu=True)
    if layout:
        partitioner.attach(accelerator, device="virtual", layout=layout)
    model, loader = start(parts)
    optimizer = jobs.adamw(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / (5 * parts))
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    batches, losses = list(loader), []
    for number, batch in enumerate([*batches, *batches[2:]]):
        if number in (2, 4):
            (accelerator.save_state if number == 2 else accelerator.load_state)(folder)
            accelerator.wait_for_everyone()
        accelerator.backward(loss := model(input_ids=batch, labels=batch).loss)
        accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(accelerator.gather(loss.detach()[None]).mean().item())
    return losses, len(accelerator.gather_for_metrics(batch)), weights_of(model)


class Module(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        loss = self.model(input_ids=batch, labels=batch).loss
        self.log("loss", loss, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("validation", self.model(input_ids=batch, labels=batch).loss, sync_dist=True)

    def configure_optimizers(self):
        return jobs.adamw(self.parameters())


def with_lightning(layout, folder):
    for epochs, resumed in ((1, None), (2, folder / "saved.ckpt")):
        model, loader = start(layout.data_ranks if layout else 1)
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        job = {"strategy": "ddp", "devices": 2} if layout else {"devices": 1}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, gradient_clip_val=0.5, **quiet, **job)
        if layout:
            partitioner.attach(trainer, device="virtual", layout=layout)
            loader = DataLoader(loader.dataset, loader.batch_size, sampler=in_order(loader.dataset, trainer))
        trainer.fit(module := Module(model), loader, ckpt_path=resumed)
        trainer.save_checkpoint(folder / "saved.ckpt")
    return trainer.validate(module, loader, verbose=False), weights_of(model)


def in_order(data, trainer):
    return torch.utils.data.DistributedSampler(data, shuffle=False, **trainer.distributed_sampler_kwargs)


@pytest.mark.parametrize("layout", LAYOUTS, ids=repr)
@pytest.mark.parametrize("train", [with_accelerate, with_lightning])
def test_it_trains_saves_and_resumes_as_one_process_does(train, layout, tmp_path):
    alone = train(None, tmp_path / "alone")
    for own in jobs.run(layout, train, tmp_path / "job", TORCHELASTIC_RUN_ID="test", GROUP_RANK=0, patience=120):
        torch.testing.assert_close(own, alone, rtol=1e-4, atol=1e-4)
