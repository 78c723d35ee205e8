# GPT-NeoX and Pythia: 50,277 ids.
path: EleutherAI/pythia-70m
