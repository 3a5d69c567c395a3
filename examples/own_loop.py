"""Your own loop on any platform: `python own_loop.py`, or `torchrun --nproc-per-node 2 own_loop.py`."""

import torch

import xbackend

with xbackend.open_backend(expandable_segments=True, tf32=False) as backend:  # cuda, ascend or cpu
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(backend.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for _ in range(50):
        x = torch.randn(32, 8, device=backend.device)
        (loss := (backend.recompute(model)(x) - x).square().mean()).backward()
        optimizer.step(), optimizer.zero_grad()
    print(f"loss {backend.all_reduce(loss.detach(), 'mean'):.6f}, peak {backend.memory().peak_bytes} bytes")
