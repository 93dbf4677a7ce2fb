"""The step that the flags describe, as Python to paste. It must do what `training.step_of` does."""

from __future__ import annotations

import json
from typing import NamedTuple

_OPTIMIZERS = {
    "adamw": "torch.optim.AdamW({})",
    "adam": "torch.optim.Adam({})",
    "sgd": "torch.optim.SGD({}, momentum=0.9)",
    "adafactor": "torch.optim.Adafactor({})",
    "adamw8bit": "partitioner.optim.AdamW8bit({})",
    "adamw-master": "partitioner.optim.AdamW({}, master_weights=True)",
}


class StepCode(NamedTuple):
    """What a step is made of."""

    device: str
    weights: str  # a dtype as Python, here and for autocast
    autocast: str | None
    scaled: bool
    optimizer: str
    clip: float
    lora_rank: int | None
    lora_targets: str | list[str]
    tf32: bool
    own_loss: bool

    def write(self, sizes: str, options: str) -> str:
        """`sizes` sets MICRO_BATCH and ACCUMULATION, and `options` are those of `compile`."""
        lines = ["import peft"] * bool(self.lora_rank) + ["import torch", "", "import partitioner", "", sizes]
        lines += ['torch.set_float32_matmul_precision("high")'] * self.tf32
        lines.append(f"model = model.to({self.weights}).train()  # your model")
        if self.own_loss:
            lines.append("model.config.get_text_config().use_cache = False")
        if self.lora_rank:
            config = f"peft.LoraConfig(r={self.lora_rank}, target_modules={json.dumps(self.lora_targets)})"
            lines.append(f"model = peft.get_peft_model(model, {config})")
        lines.append(f'partitioner.place(model, "{self.device}")')
        lines.append("params = [param for param in model.parameters() if param.requires_grad]")
        lines.append(f"optimizer = {_OPTIMIZERS[self.optimizer].format('params')}")
        lines += [f'scaler = torch.amp.GradScaler("{self.device}")'] * self.scaled
        loss = (
            "model(**batch).loss  # a batch must have its labels"
            if self.own_loss
            else "loss_of(model, batch)  # your loss"
        )
        forward = [f"loss = {loss}"]
        if self.autocast:
            forward = [f'with torch.autocast("{self.device}", {self.autocast}):', f"    {forward[0]}"]
        forward.append(f"{'scaler.scale' * self.scaled}(loss / ACCUMULATION).backward()")
        body = ["for batch in micro_batches:  # ACCUMULATION of them, each of MICRO_BATCH samples"]
        body += [f"    {line}" for line in forward]
        if self.clip:
            body += ["scaler.unscale_(optimizer)"] * self.scaled + [
                f"torch.nn.utils.clip_grad_norm_(params, {self.clip!r})"
            ]
        body += ["scaler.step(optimizer)", "scaler.update()"] if self.scaled else ["optimizer.step()"]
        body += ["optimizer.zero_grad()", "return loss.detach()"]
        lines += [
            "",
            "",
            f"@partitioner.compile({options})",
            "def step(micro_batches):",
            *(f"    {line}" for line in body),
        ]
        return "\n".join(lines)
