import json
from dataclasses import dataclass
from pathlib import Path

import lmprep_common.api as lm

records = [{"text": "Kept.", "meta": {"score": 3}}, {"text": "Poor.", "meta": {"score": 1}}]
Path("scored.jsonl").write_text("\n".join(map(json.dumps, records)))
Path("words.txt").write_text("spam")


@dataclass(kw_only=True)
class Settings(lm.TokenSettings):
    blocklist: str = lm.tracked_file("words.txt")  # A change to this file makes it another job.


def build_job(settings: Settings) -> lm.Job:
    tokenizer, blocked = lm.tokenizer(settings), set(Path(settings.blocklist).read_text().split())

    def good(docs: lm.Docs) -> lm.Docs:
        docs = docs.drop([score < 2 for score in docs.column("meta.score")], "low score")
        return docs.drop([not blocked.isdisjoint(text.split()) for text in docs.texts], "blocked word")

    return lm.job(lm.read(settings), [good, lm.encode(tokenizer, after=[tokenizer.eos_id])], lm.Npy("scored"))


tokens = lm.run(Settings, build_job, input="scored.jsonl", output_dir="scored", overwrite=True)
assert (len(tokens), tokens.text(0), tokens[0][-1]) == (1, "Kept.", 50256)
assert len(lm.open("scored")) == 1
