"""One rank of test_distributed.py: `two_ranks.py RANK`, in the test's folder."""

import itertools
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torchdata.stateful_dataloader import StatefulDataLoader

from lmprep_common.loaders import GlobalBatchSampler, GptTextDataProcessor, TokenDataset


def in_step(loader):
    """The recipe of docs/loaders.md."""
    batches = iter(loader)
    while True:
        batch = next(batches, None)
        all_have_one = torch.tensor(int(batch is not None))
        dist.all_reduce(all_have_one, dist.ReduceOp.MIN)
        if not all_have_one:
            return
        yield batch


def rows(batches):
    return [batch["input_ids"].tolist() for batch in batches]


def token_loader():
    dataset = TokenDataset("tokens.npy", 4)
    return StatefulDataLoader(dataset, batch_sampler=GlobalBatchSampler(dataset, 6, drop_last=False), num_workers=2)


if __name__ == "__main__":
    rank = int(sys.argv[1])
    dist.init_process_group("gloo", Path("store").absolute().as_uri(), rank=rank, world_size=2)
    params = json.loads(Path("params.json").read_text())
    text = GptTextDataProcessor(params)
    stopped = token_loader()
    seen = {
        "text": rows(text.create_dataloader()),
        "spawned": rows(torch.utils.data.DataLoader(text, num_workers=1, multiprocessing_context="spawn")),
        "seeded": rows(GptTextDataProcessor(params | {"shuffle_seed": 1}).create_dataloader()),
        "in step": rows(in_step(text.create_dataloader())),
        "tokens": rows(token_loader()),
        "before the stop": rows(itertools.islice(stopped, 3)),
    }
    torch.save(stopped.state_dict(), f"state{rank}.pt")
    Path(f"seen{rank}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()
