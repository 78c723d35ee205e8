import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest

from support import EOS, GPT2, hub_file, ids_of, start


@pytest.mark.slow
def test_two_ranks_see_every_sample_once_and_one_rank_resumes_them():
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader

    from lmprep_common.loaders import GlobalBatchSampler, TokenDataset

    texts = [f"file {number}" for number in range(11)]
    for number, text in enumerate(texts):
        Path(f"{number}.txt").write_text(text)
    Path("files.list").write_text("".join(f"{number}.txt\n" for number in range(11)))
    params = {"vocab_file": hub_file(GPT2, "merges.txt"), "encoder_file": hub_file(GPT2, "vocab.json")}
    params |= {"metadata_files": "files.list", "max_sequence_length": 3, "batch_size": 1, "buffer_size": 1}
    Path("params.json").write_text(json.dumps(params | {"shuffle": True, "num_workers": 2, "drop_last": False}))
    np.save("tokens.npy", np.arange(4 * 43 + 1))

    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    for process in [start(Path(__file__).with_name("two_ranks.py"), rank, env=loopback) for rank in range(2)]:
        printed = process.communicate(timeout=240)[0]
        assert process.returncode == 0, printed
    seen = [json.loads(Path(f"seen{rank}.json").read_text()) for rank in range(2)]

    def global_batches(name):
        return [a + b for a, b in itertools.zip_longest(seen[0][name], seen[1][name], fillvalue=[])]

    for name in ("text", "spawned", "seeded"):
        assert sorted(itertools.chain(*global_batches(name))) == sorted([EOS, *ids_of(text)] for text in texts)
    assert [(len(rank["text"]), len(rank["in step"])) for rank in seen] == [(5, 5), (6, 5)]
    assert sorted(itertools.chain(*global_batches("tokens"))) == np.arange(4 * 43).reshape(43, 4).tolist()

    dataset = TokenDataset("tokens.npy", 4)
    alone = StatefulDataLoader(dataset, batch_sampler=GlobalBatchSampler(dataset, 6, drop_last=False), num_workers=2)
    alone.load_state_dict(torch.load("state0.pt"))
    rest = [batch["input_ids"].tolist() for batch in alone]
    assert global_batches("before the stop") + rest == global_batches("tokens")
