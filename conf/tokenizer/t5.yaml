# T5's SentencePiece model: 32,000 ids, no BOS, no Chinese.
path: google-t5/t5-small/spiece.model
