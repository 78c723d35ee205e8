"""The patterns by which byte-level tokenizers split text, and the characters on which gigatoken's splitting differs.

gigatoken classes characters by Unicode 17, and every checked `tokenizers` by Unicode 16. The characters are given as
hexadecimal codes and ranges.
"""

NEW_LETTERS = (
    "88f c5c cdc a7ce-a7cf a7d2 a7d4 a7f1 10940-10959 10ec5-10ec7 11db0-11de9 16ea0-16ed3 16ff2-16ff6 187f8-187ff "
    "18d09-18df2 1e6c0-1e6ff 2b73a-2b73f 2cea2-2cead 323b0-33479"
)
_NEW_MARKS = "1acf-1aeb 10efa-10efb 11b60-11b67"
_NEW_SYMBOLS = (
    "20c1 2b96 fbc3-fbd2 fd90-fd91 fdc8-fdce 10ed0-10ed8 1ccfa-1ccfc 1ceba-1cef0 1f6d8 1f777-1f77a 1f8d0-1f8d8 "
    "1fa54-1fa57 1fa8a 1fa8e 1fac8 1facd 1faea 1faef 1fbfa"
)
_NO_LONGER_LOWER_CASE = "295"

_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

# Each tokenizer's patterns, in the order in which it applies them.
GPT4 = (_CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,)
QWEN2 = (GPT4[0].replace("{1,3}", ""),)
O200K = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?|"
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|"
    + _SPACES,
)
TEKKEN = (O200K[0].replace(f"{_CONTRACTION}?", "").replace("{1,3}", ""),)
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
    "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)

DISPUTED_BY_PATTERNS: dict[tuple[str, ...], str] = {
    GPT4: NEW_LETTERS,
    QWEN2: NEW_LETTERS,
    O200K: f"{NEW_LETTERS} {_NEW_MARKS} {_NO_LONGER_LOWER_CASE}",
    TEKKEN: f"{NEW_LETTERS} {_NEW_MARKS} {_NO_LONGER_LOWER_CASE}",
    DEEPSEEK: f"{NEW_LETTERS} {_NEW_MARKS} {_NEW_SYMBOLS}",
}
