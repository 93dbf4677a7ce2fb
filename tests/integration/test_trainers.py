"""`attach`, with the real libraries."""

import copy

import lightning
import pytest
import torch
import transformers as hf
from torch.nn import functional as F

import partitioner
from partitioner.demo.training import eager_peak
from partitioner.driver.devices import OWNERS
from support import assert_same, mlp, run_script, steps_of
from support.real_models import BATCH, MODELS, gpt2, logged, trainer, windows


def fresh(name, folder, steps, **arguments):
    torch.manual_seed(0)
    return trainer(*MODELS[name](False), folder, steps, **arguments)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("gpt2", {}),
        pytest.param(
            "llama_with_lora",
            {"optim": "adamw_torch", "gradient_accumulation_steps": 2, "gradient_checkpointing": True},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_hugging_face_trains_evaluates_saves_and_resumes(tmp_path, name, arguments):
    arguments = {**arguments, "learning_rate": 1e-3, "adam_epsilon": 1e-5, "save_strategy": "steps", "save_steps": 2,
                 "eval_strategy": "steps", "eval_steps": 2, "label_names": ["labels"]}  # fmt: skip
    eager = fresh(name, tmp_path / "eager", 4, **arguments)
    with eager_peak(eager.model, torch.device("cpu")) as peak:
        eager.train()
    budget = peak() // 3

    def check(run):
        for key in ("loss", "eval_loss", "grad_norm"):
            assert logged(run, key) == pytest.approx(logged(eager, key), rel=1e-4)
        assert_same(run.model.state_dict(), eager.model.state_dict(), exact=False)

    first = fresh(name, tmp_path / "first", 4, **arguments)
    assert partitioner.attach(first, budget=budget, device="virtual") is first
    first.train()
    check(first)
    assert 0 < first.plan.peak_bytes <= first.stats.peak_bytes <= budget
    for wrap in (lambda run: partitioner.attach(run, budget=2 * budget, device="virtual"), lambda run: run):
        resumed = wrap(fresh(name, tmp_path / "resumed", 4, **arguments))
        resumed.train(resume_from_checkpoint=str(tmp_path / "first" / "checkpoint-2"))
        check(resumed)


def test_generation_and_save_pretrained_stay_in_the_budget(tmp_path):
    run = partitioner.attach(fresh("gpt2", tmp_path, 1), budget=900_000, device="virtual")
    run.train()
    run.model.save_pretrained(tmp_path / "saved")
    plain, prompt = hf.GPT2LMHeadModel.from_pretrained(tmp_path / "saved"), torch.tensor([[5, 6, 7]])
    outputs = []
    for model in (run.model.eval(), plain):
        torch.manual_seed(0)
        outputs.append(model.generate(prompt, max_new_tokens=6, do_sample=True, pad_token_id=0).tolist())
    assert outputs[0] == outputs[1]
    assert run.stats.peak_bytes <= 900_000


@pytest.mark.slow
def test_varying_lengths_reuse_the_solvers_plans(tmp_path):
    """Accumulation 8, and batches padded to their longest row."""
    torch.manual_seed(0)
    model = hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=128, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    )
    steps, text = 16, torch.randint(1, 128, (1000,))
    rows = [windows(text, int(torch.randint(8, 65, ())))[0] for _ in range(steps * 8 * BATCH)]

    def collate(rows):
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

    run = trainer(model, lambda: {}, tmp_path, steps, gradient_accumulation_steps=8, remove_unused_columns=False)
    run.train_dataset, run.data_collator = rows, collate
    partitioner.attach(run, budget=900_000, device="virtual")
    training_step, reused = run.training_step, []

    def watched(*args):
        account = run.plan and OWNERS["virtual"].accounts.last
        solves = account and account.planner.solves
        loss = training_step(*args)
        if run.state.global_step >= 10:
            largest = max(run.plan.parts, key=lambda part: len(part.compiled.schedule.instructions))
            reused.append(largest.compiled.solved and account.planner.solves == solves)
        return loss

    run.training_step = watched
    run.train()
    assert len(reused) == 48
    assert sum(reused) / len(reused) >= 0.95
    assert run.stats.peak_bytes <= 900_000


@pytest.mark.slow
def test_dpo_with_its_triton_kernels():
    if torch.__version__ < "2.12":
        pytest.skip("Triton 3.6's interpreter cannot run the loops of TRL's kernels under numpy 2.4")
    assert run_script("support/trl_dpo.py").endswith("ok\n")


class Classifier(lightning.LightningModule):
    def __init__(self, manual):
        super().__init__()
        self.body, self.automatic_optimization, self.losses = mlp(dropout=0.1), not manual, []

    def training_step(self, batch, index):
        loss = F.cross_entropy(self.body(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        self.losses.append(loss.detach())
        if not self.automatic_optimization:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch, index):
        self.log("accuracy", (self.body(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), eps=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("manual", "settings"), [(False, {"gradient_clip_val": 0.5}), (False, {"accumulate_grad_batches": 2}), (True, {})]
)
def test_lightning_trains_validates_and_resumes(tmp_path, manual, settings):
    data = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(torch.randn(256, 64), torch.randint(10, (256,))), 64
    )

    def run(wrap):
        seen = []
        for epochs, checkpoint in ((1, None), (2, tmp_path / "saved.ckpt")):
            torch.manual_seed(0)
            quiet = dict.fromkeys(
                ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
            )
            fit, model = (
                wrap(lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet, **settings)),
                Classifier(manual),
            )
            fit.fit(model, data, data, ckpt_path=checkpoint)
            fit.save_checkpoint(tmp_path / "saved.ckpt")
            seen += [model.losses, dict(fit.callback_metrics), copy.deepcopy(model.state_dict())]
        return fit, seen

    fit, seen = run(lambda fit: partitioner.attach(fit, budget=150_000, device="virtual"))
    assert_same(seen, run(lambda fit: fit)[1], exact=False)
    assert 0 < fit.stats.peak_bytes <= 150_000
    assert steps_of(fit.plan)


def test_what_attach_refuses(tmp_path):
    with pytest.raises(TypeError, match="not a Sequential"):
        partitioner.attach(mlp())
    with pytest.raises(partitioner.UnsupportedError, match='device="virtual"'):
        partitioner.attach(trainer(*gpt2(False), tmp_path, 1))
    with pytest.raises(partitioner.UnsupportedError, match="DDPStrategy"):
        partitioner.attach(
            lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, logger=False), device="virtual"
        )
