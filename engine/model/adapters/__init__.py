"""LoRA adapters in PEFT's format. The head opens each into plain data, from which every rank reads its own share."""
