"""Run by test_trainers.py: TRL's DPO, with the Triton kernels that it uses on a GPU run by the interpreter."""

import tempfile
import types

import datasets
import pytest
import tokenizers
import torch
import transformers as hf
import triton.language as tl
import trl
import trl.kernels.chunked_logprob
import trl.trainer.utils

import partitioner
from support import SCALED, steps_of
from support.real_models import SMALL, TEXT, logged

for module in (trl.kernels.chunked_logprob, trl.trainer.utils):
    module._use_triton = lambda device: True
# The interpreter has no libdevice.
trl.kernels.chunked_logprob.libdevice = types.SimpleNamespace(expm1=lambda x: tl.exp(x) - 1)


def dpo(folder):
    vocabulary = {token: i for i, token in enumerate(["<pad>", "<end>", *sorted(set(TEXT))])}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=characters, pad_token="<pad>", eos_token="<end>")
    rows = [
        {"prompt": TEXT[i : i + 40], "chosen": TEXT[i + 40 : i + 44], "rejected": TEXT[i + 90 : i + 93]}
        for i in range(0, 800, 100)
    ]
    torch.manual_seed(0)
    config = hf.LlamaConfig(**SMALL | {"num_hidden_layers": 3}, vocab_size=len(vocabulary))
    settings = trl.DPOConfig(
        folder, max_steps=4, per_device_train_batch_size=2, logging_steps=1, learning_rate=1e-3, adam_epsilon=1e-5,
        use_cpu=True, bf16=False, gradient_checkpointing=False, save_strategy="no", report_to="none", disable_tqdm=True,
    )  # fmt: skip
    model, reference = hf.LlamaForCausalLM(config), hf.LlamaForCausalLM(config)
    return trl.DPOTrainer(
        model, reference, settings, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        eager = dpo(folder)
        eager.train()
        ample = partitioner.attach(dpo(folder), device="virtual")
        ample.train()
        budget = ample.plan.peak_bytes * 2 // 3  # the measured peak holds the interpreter's garbage too
        del ample
        ours = partitioner.attach(dpo(folder), budget=budget, device="virtual", hardware=SCALED)
        ours.train()
    print(ours.plan)
    steps = steps_of(ours.plan)
    assert logged(ours) == pytest.approx(logged(eager), rel=1e-3)
    assert ours.stats.peak_bytes <= budget
    assert len(ours.plan.parts) > 10, "it has many syncs"
    assert any(step.op.facts.name == "pure_kernel" for step in steps)
    assert any(step.again for step in steps), "it still recomputes"
    print("ok")
