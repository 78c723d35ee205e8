# XLM-R's SentencePiece model: 250,000 ids, in SentencePiece's numbering, not the pretrained model's.
path: FacebookAI/xlm-roberta-base/sentencepiece.bpe.model
