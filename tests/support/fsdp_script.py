"""A script for FSDP2 that knows nothing of us: tied weights, accumulation, clipping, logging and a full state dict."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

width, layers, length = map(int, sys.argv[1:4])
policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if "bf16" in sys.argv else MixedPrecisionPolicy()
if not dist.is_initialized():
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
if torch.cuda.is_available():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))

torch.manual_seed(dist.get_rank())
sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=512, use_cache=False, tie_word_embeddings=True, **sizes))
for layer in model.model.layers:
    fully_shard(layer, mp_policy=policy)
fully_shard(model, mp_policy=policy)
assert isinstance(model, FSDPModule) and isinstance(model, LlamaForCausalLM)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-4)

losses = []
for tokens in torch.randint(512, (3, 2, 2, length)).to(model.device):
    for last, part in enumerate(tokens):
        model.set_requires_gradient_sync(bool(last))
        loss = model(input_ids=part, labels=part).loss
        loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    total = loss.detach().clone()
    dist.all_reduce(total)
    losses += [total.item(), norm.full_tensor().item()]
if "save" in sys.argv:
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    losses += [weight.norm().item() for weight in state.values()]
if dist.get_rank() == 0:
    print(json.dumps(losses))
