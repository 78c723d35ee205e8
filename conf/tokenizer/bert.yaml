# BERT, uncased: 30,522 ids. Its EOS is [SEP].
path: google-bert/bert-base-uncased
