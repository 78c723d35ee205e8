# RoBERTa: 50,265 ids.
path: FacebookAI/roberta-base
