"""A job in hfai's oldest style: only rank 0 hears of a suspension, and the other processes never call Luciola."""

import os
import time
from pathlib import Path

import hfai
import torch
from hfai.nccl import distributed


def train(rank):
    master = f"tcp://{os.environ['MASTER_IP']}:{os.environ['MASTER_PORT']}"
    distributed.init_process_group("gloo", master, world_size=2, rank=rank)
    start_method = ("fork", "spawn")[rank]
    steps_to_save = 20  # for which it needs every process
    for batch in torch.utils.data.DataLoader(range(10**6), num_workers=1, multiprocessing_context=start_method):
        distributed.all_reduce(batch)
        Path("training").touch()
        time.sleep(0.05)
        is_asked = rank == 0 and hfai.receive_suspend_command()
        if not (steps_to_save := steps_to_save - is_asked):
            Path("saved").touch()
            hfai.go_suspend()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
