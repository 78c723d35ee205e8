"""Text to the .bin and .idx pair that Megatron-LM and NeMo read: one pair for each JSON key.

    python scripts/prepare_megatron.py dataset=fineweb_edu tokenizer=neox shards=true
    python scripts/prepare_megatron.py input=my/corpus.jsonl json_keys=[text,title] split_sentences=true

A record is {"text": "..."}, or a line of a .txt file. The input's order is kept: Megatron shuffles as it trains.
"""

from dataclasses import dataclass

import lmprep_common.api as lm


@dataclass(kw_only=True)
class Settings(lm.WhereSettings, lm.TokenSettings):
    """A field added here is a new key."""

    normalizer: str | None = "${if:${ftfy},NFC,null}"
    prefix: str = "corpus"  # Files are named {prefix}_{key}_{document or sentence}.bin and .idx.
    shards: bool = False  # One pair for each input file, {prefix}_{n:05d}_{key}_document, so that nothing is copied.
    json_keys: list[str] | None = None  # Several keys, as [text,title]: one pair each, from one pass. Else text_key.
    files_filter: str | None = None  # A glob for the files inside an input folder, such as **/*.jsonl.gz.
    add_bos_token: bool | None = None  # Start each document with the tokenizer's BOS; null does as the tokenizer does.
    own_markers: bool = False  # Keep what the tokenizer itself puts around a text, such as BOS, or [CLS] and [SEP].
    append_eod: bool = True  # End each document with the tokenizer's EOS.
    split_sentences: bool = False  # One sequence a sentence (NLTK's English Punkt), for BERT and T5.
    keep_newlines: bool = False  # With split_sentences, keep the whitespace after each sentence.
    # mmap, lazy, cached or retmmap. megatron-core reads only mmap.
    dataset_impl: str = lm.one_of("mmap", "lazy", "cached", "retmmap", default="mmap")
    need_pad_id: bool = False  # Add <pad> if the tokenizer has no pad token. retmmap needs it.
    retrieval_db: bool = False  # retmmap: one more chunk of padding after each entry.
    chunk_size: int = lm.at_least(1, 64)  # retmmap: tokens in a chunk.
    chunk_stride_size: int = lm.at_least(1, 64)  # retmmap: tokens between the starts of chunks; must divide the size.


def process_document(text: str, fields: lm.Fields, settings: Settings) -> str | lm.Drop:
    """Gets the cleaned text and the whole record. Returns the text to tokenize, or lm.Drop("a reason")."""
    return text


def build_job(settings: Settings) -> lm.Job:
    source = lm.read(
        settings, settings.json_keys, files_filter=settings.files_filter, join_lists=False, strip_lines=True
    )
    tokenizer = lm.tokenizer(settings, need_pad=settings.need_pad_id)
    before = None  # which leaves it to add_bos_token
    after = []
    if settings.own_markers:
        before = tokenizer.own_markers.before or None
        after += tokenizer.own_markers.after
    if settings.append_eod:
        after.append(tokenizer.eos_id)
    chunking = lm.Chunking.of(  # None, but for retmmap
        settings.dataset_impl, settings.chunk_size, settings.chunk_stride_size, settings.retrieval_db, tokenizer.pad_id
    )
    encode = lm.encode(  # it drops empty documents
        tokenizer,
        before,
        after,
        sentences=settings.split_sentences,
        keep_newlines=settings.keep_newlines,
        chunking=chunking,
    )
    steps = [lm.where(settings), lm.clean(settings), lm.each(process_document, settings), encode]
    return lm.job(source, steps, lm.Megatron(settings.prefix, layout=settings.dataset_impl, shards=settings.shards))


def main() -> None:
    lm.main(Settings, build_job, lm.original_flags.MEGATRON)


if __name__ == "__main__":
    main()
