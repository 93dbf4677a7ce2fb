"""Hugging Face's mixtures of experts, small but with most of their bytes in the experts."""

import torch
import transformers as hf

_SHARED = {
    "vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4,
    "num_experts_per_tok": 2, "use_cache": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16}
_GROUPS = {"n_routed_experts": 16, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
_NARROW = {"moe_intermediate_size": 128, "intermediate_size": 64}
OWN = {
    "mixtral": {"num_local_experts": 16, "intermediate_size": 128, "output_router_logits": True},
    "qwen3_moe": {"num_experts": 16, "head_dim": 16, **_NARROW},
    "gpt_oss": {"num_local_experts": 16, "intermediate_size": 128, "head_dim": 16, "sliding_window": 8},
    "deepseek_v3": {**_LATENT, **_GROUPS, **_NARROW},
}


def mixture(name, seed=0, **changes):
    torch.manual_seed(seed)
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **_SHARED | OWN.get(name, {}) | changes))


def stacks(model):
    return [param for param in model.parameters() if param.dim() == 3]


def layer_bytes(model):
    """Of one layer's experts."""
    return sum(param.nbytes for param in stacks(model)) // model.config.num_hidden_layers


def freeze_experts(model):
    for param in stacks(model):
        param.requires_grad_(False)
    return model


def trainer(model, clip=1.0):
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-3, eps=1e-4)

    def step(tokens):
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(trained, clip)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
