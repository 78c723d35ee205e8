# GPT-2: 50,257 ids.
path: openai-community/gpt2
