"""The job, which runs once on each node: train.py CHECKPOINT_FOLDER EPOCHS. After a preemption it simply runs again."""

import sys

import classifier
import torch
import torch.nn.functional as F

import luciola
import luciola.distributed as dist

folder, epochs = sys.argv[1], int(sys.argv[2])
dist.init_process_group()
torch.manual_seed(dist.get_rank())

pictures = luciola.datasets.ImageNet("train", transform=classifier.to_tensor)
sampler = torch.utils.data.DistributedSampler(pictures)
loader = pictures.loader(batch_size=32, sampler=sampler)
model = luciola.optimize(classifier.build(len(pictures.meta["classes"])))
model = luciola.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

first_epoch, first_step, _ = luciola.checkpoint.init(model, optimizer, ckpt_path=folder, loader=loader)
print(f"Starting at epoch {first_epoch}, step {first_step}, on {dist.get_world_size()} ranks")
for epoch in range(first_epoch, epochs):
    sampler.set_epoch(epoch)
    loader.set_step(first_step)
    for step, (images, labels) in enumerate(loader, first_step):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        if step % 20 == 0:
            print(f"Epoch {epoch}, step {step}: loss {loss.item():.3f}")
        model.try_save(epoch, step + 1)
    first_step = 0
model.try_save(epochs, 0, force=True)
dist.destroy_process_group()
