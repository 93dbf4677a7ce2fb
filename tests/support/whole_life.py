"""A job on `cpu` whose state is several times its budget: whole_life.py LOOP FOLDER.

Its first run loads weights, trains, evaluates, saves, and is killed in its second step. The next resumes, trains to
the third step, rewinds to the second, which was the best, and exports it. Both print the kernel's count by phase.
"""

import contextlib
import os
import signal
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

import partitioner
from partitioner.runtime import system

LAYERS, WIDTH = 16, 2048  # 256 MiB of weights, and twice that of Adam's state
BUDGET = 256 << 20
STEPS, FATAL, BEST = 3, 2, 2
SAMPLE = {"x": torch.linspace(-1, 1, WIDTH), "labels": torch.linspace(0, 1, WIDTH)}
BATCH = {name: tensor[None] for name, tensor in SAMPLE.items()}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))

    def forward(self, x, labels):
        for layer in self.layers:
            x = x + layer(x).tanh() / 8
        return {"loss": (x - labels).square().mean(), "mean": x.mean(1)}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)


def train(model, optimizer):
    model(**BATCH)["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()


class Life:
    def __init__(self, folder):
        self.folder, self.first = folder, not (folder / "run").exists()
        torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports much of PyTorch
        system.reset_peak_resident()
        self.before = system.resident_bytes()
        self.model = partitioner.place(Net, "cpu", weights=folder / "first.safetensors")
        self.end("load")

    def end(self, phase):
        print("phase", phase, system.peak_resident_bytes() - self.before, flush=True)
        system.reset_peak_resident()

    def stepped(self, number):
        self.end("train")
        if self.first and number == FATAL:
            os.kill(os.getpid(), signal.SIGKILL)


def plain(folder):
    life = Life(folder)
    model, optimizer = life.model, adamw(life.model)
    step = partitioner.compile(train, budget=BUDGET)
    evaluate = partitioner.compile(torch.no_grad()(lambda: model(**BATCH)["loss"]), budget=BUDGET)
    done = (partitioner.checkpoint.load(folder / "run", model=model, optimizer=optimizer) or {"done": 0})["done"]
    life.end("resume")
    for number in range(done + 1, STEPS + 1):
        step(model, optimizer)
        life.stepped(number)
        evaluate()
        life.end("evaluate")
        partitioner.checkpoint.save(folder / "run", model=model, optimizer=optimizer, done=number)
        if number == BEST:
            partitioner.checkpoint.save(folder / "best", model=model)
        life.end("save")
    partitioner.checkpoint.load(folder / "best", model=model)
    life.end("rewind")
    partitioner.checkpoint.export(folder / "best", folder / "best.pt", "model")
    save_file(model.state_dict(), folder / "model.safetensors")
    life.end("export")


def hugging_face(folder):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Phases(TrainerCallback):
        on_train_begin = staticmethod(lambda *_, **__: life.end("resume"))
        on_step_end = staticmethod(lambda _, state, *__, **___: life.stepped(state.global_step))
        on_evaluate = staticmethod(lambda *_, **__: life.end("evaluate"))
        on_save = staticmethod(lambda *_, **__: life.end("save"))

    arguments = TrainingArguments(
        folder / "arguments", max_steps=STEPS, per_device_train_batch_size=1, max_grad_norm=0, use_cpu=True,
        lr_scheduler_type="constant", eval_strategy="steps", eval_steps=1, save_steps=1, save_total_limit=1,
        load_best_model_at_end=True, metric_for_best_model="score", disable_tqdm=True, report_to=[],
    )  # fmt: skip
    life = Life(folder)
    arguments.output_dir = str(folder / "run")
    trainer = Trainer(
        life.model, arguments, train_dataset=[SAMPLE] * STEPS, eval_dataset=[SAMPLE], callbacks=[Phases],
        optimizers=(adamw(life.model), None), compute_metrics=lambda _: {"score": trainer.state.global_step == BEST},
    )  # fmt: skip
    partitioner.attach(trainer, budget=BUDGET, device="cpu").train(resume_from_checkpoint=not life.first or None)
    life.end("rewind")
    trainer.save_model(folder)
    life.end("export")


def under_lightning(folder):
    import lightning

    class Module(lightning.LightningModule):
        on_train_start = staticmethod(lambda: life.end("resume"))
        on_validation_epoch_end = staticmethod(lambda: life.end("evaluate"))
        on_train_batch_start = staticmethod(lambda *_: life.end("save"))

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def on_train_batch_end(self, *_):
            life.stepped(self.global_step)

        def validation_step(self, batch):
            self.log_dict({"loss": self.net(**batch)["loss"], "score": float(self.global_step == BEST)}, batch_size=1)

        def configure_optimizers(self):
            return adamw(self)

    life, module = Life(folder), Module()
    module.net, data = life.model, torch.utils.data.DataLoader([SAMPLE])
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder / "run", "best", "score", mode="max", save_last=True)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "num_sanity_val_steps"], False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=STEPS, callbacks=[saver], **quiet)
    partitioner.attach(trainer, budget=BUDGET, device="cpu")
    trainer.fit(module, data, data, ckpt_path=None if life.first else "last")
    life.end("save")
    trainer.validate(module, data, ckpt_path="best", verbose=False)
    life.end("rewind")
    save_file(module.net.state_dict(), folder / "model.safetensors")
    life.end("export")


LOOPS = {"plain": plain, "hugging_face": hugging_face, "lightning": under_lightning}

if __name__ == "__main__":
    with contextlib.chdir(sys.argv[2]):
        LOOPS[sys.argv[1]](Path.cwd())
