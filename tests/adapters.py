"""Random LoRA adapters for tiny checkpoints: saved by PEFT itself, or written directly where only speed matters."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

_NOT_ADAPTABLE = ("lm_head", "kv_b_proj", "router.proj", "router.layer")


def peft_adapter(folder, model, token_ids, *, seed=0, **settings):
    """Saves an adapter for the checkpoint. Returns the logits that PEFT gives the tokens, having loaded it again."""
    from peft import LoraConfig, PeftModel, get_peft_model

    network = _load(model)
    # PEFT's own "all-linear" would take in routed experts.
    linear = [name for name, module in network.named_modules() if type(module) is torch.nn.Linear]
    targets = [name for name in linear if not name.endswith(_NOT_ADAPTABLE)]
    network = get_peft_model(network, LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": targets} | settings))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in network.named_parameters():
            if ".lora_A." in name or ".lora_B." in name:
                tensor.copy_(_random_factor(tensor.shape, generator))
        network.save_pretrained(folder)
        network = PeftModel.from_pretrained(_load(model), folder)
        return network(input_ids=torch.tensor([token_ids]), use_cache=False).logits[0]


def random_adapter(folder, table, *, seed=0, rank=4, only="") -> Path:
    """For each projection in the tensor table that has `only` in its name."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    generator = torch.Generator().manual_seed(seed)
    factors = {}
    for tensors in table.layers:
        for tensor in tensors.values():
            if tensor.adaptable and only in tensor.name:
                module = "base_model.model." + tensor.name.removesuffix(".weight")
                num_outputs, num_inputs = tensor.stored_shape
                factors[f"{module}.lora_A.weight"] = _random_factor((rank, num_inputs), generator)
                factors[f"{module}.lora_B.weight"] = _random_factor((num_outputs, rank), generator)
    save_file(factors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": "all-linear"}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def _random_factor(shape, generator):
    """Large enough to show in the logits, and exact in bfloat16, as the weights of the checkpoints are."""
    return (0.5 * shape[-1] ** -0.5 * torch.randn(shape, generator=generator)).bfloat16().float()


def _load(model):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    is_multimodal = hasattr(AutoConfig.from_pretrained(model), "text_config")
    loader = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    return loader.from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
