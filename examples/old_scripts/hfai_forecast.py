"""A training script as one would write it for hfai. It forecasts ETTh1, and names nothing of Luciola's.

luciola data download LTSF --data-name ETTh1
luciola python examples/old_scripts/hfai_forecast.py run -- --nodes 1 --follow
"""

import hf_env

hf_env.set_env("202111")

import argparse
import os

import hfai
import hfai.nccl.distributed as dist
import torch
from hfai.datasets import LTSF
from hfai.nn.parallel import DistributedDataParallel
from torch import nn

PAST, FUTURE = 96, 24


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(PAST, 64), nn.Linear(64, FUTURE)
        self.mix = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)

    def forward(self, x):
        return self.head(self.mix(self.embed(x.mT))).mT


def main(local_rank, args):
    nodes, node = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    master = f"tcp://{os.environ['MASTER_IP']}:{os.environ['MASTER_PORT']}"
    dist.init_process_group("nccl", master, world_size=nodes * args.workers, rank=node * args.workers + local_rank)
    device = torch.device("cuda", local_rank) if torch.cuda.is_available() else torch.device("cpu")
    torch.manual_seed(dist.get_rank())

    dataset = LTSF("ETTh1", split="train", seq_len=PAST, label_len=0, pred_len=FUTURE, features="M")
    sampler = torch.utils.data.DistributedSampler(dataset)
    loader = dataset.loader(batch_size=128, sampler=sampler, num_workers=1)
    model = DistributedDataParallel(hfai.nn.to_hfai(Forecaster()).to(device))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)

    path = os.path.join(args.folder, "latest.pt")
    first_epoch, first_step, _ = hfai.checkpoint.init(model, optimizer, scheduler=scheduler, ckpt_path=path)
    if local_rank == 0:
        print(f"From epoch {first_epoch}, step {first_step}, on {dist.get_world_size()} ranks")
    for epoch in range(first_epoch, args.epochs):
        sampler.set_epoch(epoch)
        loader.set_step(first_step)
        for step, (x, y, _, _) in enumerate(loader, first_step):
            forecast = dataset.get_scaler().inverse_transform(model(x.to(device)))
            loss = nn.functional.mse_loss(forecast, y.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if local_rank == 0 and step % 10 == 0:
                print(f"Epoch {epoch}, step {step}: loss {loss.item():.3f}")
            model.try_save(epoch, step + 1)
        first_step = 0
        scheduler.step()
    if dist.get_rank() == 0:
        os.makedirs(args.folder, exist_ok=True)
        torch.save(model.module.state_dict(), os.path.join(args.folder, "final.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="for the checkpoints")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=hfai.utils.num_gpus() or 2, help="on each node")
    args = parser.parse_args()
    hfai.set_watchdog_time(600)
    hfai.multiprocessing.spawn(main, args=(args,), nprocs=args.workers, bind_numa=True)
