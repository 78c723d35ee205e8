# SmolLM2's chat model: the same ids, and a chat template.
path: HuggingFaceTB/SmolLM2-135M-Instruct
