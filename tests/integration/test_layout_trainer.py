"""Hugging Face's Trainer under a layout."""

import dataclasses
from unittest import mock

import pytest
import torch
import transformers as hf

import partitioner
from partitioner import Layout
from partitioner.passes.cost.cards import DEFAULT
from support import jobs

BATCH, STEPS = 8, 4


def trainer_for(folder, data_ranks, **options):
    torch.manual_seed(0)
    model, rows = jobs.gpt2(), []
    for number, ids in enumerate(torch.randint(128, (2 * BATCH * STEPS, 16))):
        rows.append({"input_ids": ids, "labels": ids.where(torch.arange(16) < 4 + number % 12, -100)})
    sizes = dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], BATCH // data_ranks)
    every = {"logging_steps": 1, "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "max_steps": STEPS}
    training = {"learning_rate": 1e-3, "adam_epsilon": 1e-5, "gradient_accumulation_steps": 2}
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True}
    settings = hf.TrainingArguments(folder, **sizes, **every, **training, **quiet | options)

    def metrics(predicted):
        return {"rows": len(predicted.label_ids), "first": float(predicted.predictions[:, 0, 0] @ range(13))}

    trainer = hf.Trainer(model, settings, train_dataset=rows, eval_dataset=rows[:13], compute_metrics=metrics)
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def outcome(trainer):
    keys = "loss", "grad_norm", "eval_rows", "eval_first"
    history = {key: [entry[key] for entry in trainer.state.log_history if key in entry] for key in keys}
    return history, {name: tensor.numpy().copy() for name, tensor in trainer.model.state_dict().items()}


def train(layout, folder):
    results = []
    for resume in (None, f"{folder}/checkpoint-2"):
        trainer = partitioner.attach(trainer_for(folder, layout.data_ranks), device="virtual", layout=layout)
        trainer.train(resume_from_checkpoint=resume)
        results.append(outcome(trainer))
    return results


@pytest.mark.parametrize(
    "layout",
    [
        Layout(shard=2),
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (Layout(shard=2, tensor=2), Layout(data=2, pipeline=2))
        ),
    ],
    ids=str,
)
@pytest.mark.slow
def test_it_trains_evaluates_saves_and_resumes_as_one_process_does(layout, tmp_path):
    alone = trainer_for(tmp_path / "alone", 1)
    alone.train()
    history, weights = outcome(alone)
    for results in jobs.run(layout, train, tmp_path / "job"):
        for own_history, own_weights in results:
            torch.testing.assert_close(own_history, history, rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(own_weights, weights, rtol=1e-4, atol=2e-5)
    saved = hf.GPT2LMHeadModel.from_pretrained(tmp_path / "job" / f"checkpoint-{STEPS}")
    jobs.assert_same_weights(saved, alone.model)


def train_unedited(layout, folder):
    with partitioner.install(device="virtual", layout=layout):
        (trainer := trainer_for(folder, layout.data_ranks)).train()
        return outcome(trainer)


@pytest.mark.slow
def test_so_it_does_under_the_launcher(tmp_path):
    (alone := trainer_for(tmp_path / "alone", 1)).train()
    for own in jobs.run(Layout(pipeline=2), train_unedited, tmp_path / "job"):
        torch.testing.assert_close(own, outcome(alone), rtol=1e-4, atol=1e-4)


def with_noise(rows):
    batch = hf.default_data_collator(rows)
    return batch | {"input_ids": batch["input_ids"].roll(int(torch.randint(16, ())), 1)}


def train_with_a_random_collator(layout, folder):
    """Processes of one model that got different batches would refuse to go on."""
    trainer = trainer_for(folder, 1, dataloader_num_workers=1, include_num_input_tokens_seen="all")
    trainer.data_collator, trainer.args.eval_strategy, trainer.args.max_steps = with_noise, "no", 1
    partitioner.attach(trainer, device="virtual", layout=layout).train()
    return trainer.state.num_input_tokens_seen


@pytest.mark.slow
def test_the_parts_of_one_model_get_the_same_batches_and_count_each_token_once(tmp_path):
    assert jobs.run(Layout(pipeline=2), train_with_a_random_collator, tmp_path) == [2 * BATCH * 16] * 2


def resume_on_a_card(layout, folder):
    sizes = []
    for resume in (None, f"{folder}/checkpoint-2"):
        trainer = trainer_for(folder, layout.data_ranks, use_cpu=False)
        load = torch.optim.Optimizer.load_state_dict

        def noting(optimizer, state, load=load):
            sizes.extend(t.nbytes for each in state["state"].values() for t in each.values() if t.is_cuda)
            return load(optimizer, state)

        with mock.patch.object(torch.optim.Optimizer, "load_state_dict", noting):
            partitioner.attach(trainer, layout=layout).train(resume_from_checkpoint=resume)
        sizes.append(outcome(trainer)[0]["loss"])
    return sizes


@pytest.mark.gpu
def test_on_cards_a_resume_loads_no_state_onto_them(tmp_path):
    for first, resumed in jobs.on_cards(Layout(shard=2), resume_on_a_card, tmp_path):
        torch.testing.assert_close(resumed, first, rtol=1e-4, atol=1e-4)


def train_unaveraged(layout, folder):
    trainer = trainer_for(folder, 1, average_tokens_across_devices=False)
    partitioner.attach(trainer, device="virtual", layout=layout).train()
    return outcome(trainer)[0]


@pytest.mark.slow
def test_the_loss_is_that_of_one_process_when_tokens_are_not_averaged(tmp_path):
    alone = trainer_for(tmp_path / "alone", 1)
    alone.train()
    for history in jobs.run(Layout(tensor=2), train_unaveraged, tmp_path / "job"):
        torch.testing.assert_close(history, outcome(alone)[0], rtol=1e-4, atol=1e-4)


class Watching(hf.TrainerCallback):
    def on_substep_end(self, args, state, control, model, **_):
        self.seen = model.lm_head.weight.grad.norm().item()


def train_in_a_pipeline(layout, folder, callbacks):
    trainer = trainer_for(folder, 1)
    trainer.args.eval_strategy = trainer.args.save_strategy = "no"
    trainer.callback_handler.callbacks += callbacks
    partitioner.attach(trainer, device="virtual", layout=layout).train() if layout else trainer.train()
    return layout and jobs.most_in_flight(trainer.plan), [one.seen for one in callbacks]


@pytest.mark.slow
def test_a_pipeline_overlaps_micro_batches_unless_a_callback_looks_between_them(tmp_path):
    layout = Layout(pipeline=2)
    assert jobs.run(layout, train_in_a_pipeline, tmp_path, []) == [(2, []), (1, [])]
    seen = pytest.approx(train_in_a_pipeline(None, tmp_path, [Watching()])[1], rel=1e-4)
    assert jobs.run(layout, train_in_a_pipeline, tmp_path, [Watching()]) == [(1, seen)] * 2


def train_as_ranked(layout, folder, hardware):
    trainer = trainer_for(folder, layout.data_ranks)
    partitioner.attach(trainer, device="virtual", layout="auto", hardware=hardware).train()
    return outcome(trainer), trainer.plan.setting.mesh.data * trainer.plan.setting.mesh.shard


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_an_automatic_layout_keeps_the_samples_of_each_update(replicas, tmp_path):
    """Between machines of one process each, a pipeline sends less than replicas do. But it records twice as much."""
    alone = trainer_for(tmp_path / "alone", 1)
    alone.train()
    hardware = (
        dataclasses.replace(DEFAULT, record_seconds=0, issue_seconds=0, kernel_seconds=1e-9)
        if replicas == 1
        else DEFAULT
    )
    results = jobs.run(Layout(data=2), train_as_ranked, tmp_path / "job", hardware, LOCAL_WORLD_SIZE=1)
    for own, chosen in results:
        torch.testing.assert_close(own, outcome(alone), rtol=1e-4, atol=1e-4)
        assert chosen == replicas
