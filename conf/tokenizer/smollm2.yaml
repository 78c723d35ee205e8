# SmolLM2's base model: 49,152 ids.
path: HuggingFaceTB/SmolLM2-135M
