"""The matching loss under accelerate. For several processes, use `accelerate launch`."""

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader

import driftbridge as db

torch.manual_seed(0)
data = 0.5 * torch.randn(4096, 2) + 3
accelerator, network = Accelerator(), db.nn.MLP(2)
set_seed(0, device_specific=True)  # each process needs its own noise and times
wrapped, optimiser, loader = accelerator.prepare(
    network, torch.optim.Adam(network.parameters(), 3e-3), DataLoader(data, 128, shuffle=True)
)
field = db.Predictor(wrapped)  # around the prepared network, so that gradients are shared

for _ in range(8 * accelerator.num_processes):
    for batch in loader:
        optimiser.zero_grad()
        accelerator.backward(db.matching_loss(field, db.Pairs.from_noise(batch)))
        optimiser.step()

if accelerator.is_main_process:  # the bare network does not wait for the other processes
    made = db.Process(db.Predictor(network), db.Normal.standard(2)).sample(2000)
    print(f"mean {made.mean():.2f}, deviation {made.std():.2f}")
    assert abs(made.mean() - 3) < 0.2
    assert abs(made.std() - 0.5) < 0.15
