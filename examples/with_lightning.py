"""The matching loss in Lightning, with bfloat16 for the network. Times stay in float32."""

import lightning
import torch
from torch.utils.data import DataLoader

import driftbridge as db


class Flow(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.field = db.Predictor(db.nn.MLP(2))

    def training_step(self, batch):
        return db.matching_loss(self.field, db.Pairs.from_noise(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


torch.manual_seed(0)
data = 0.5 * torch.randn(4096, 2) + 3
module = Flow()
trainer = lightning.Trainer(
    max_steps=250, precision="bf16-mixed", devices=1, logger=False, enable_checkpointing=False
)
trainer.fit(module, DataLoader(data, batch_size=128, shuffle=True))

made = db.Process(module.field, db.Normal.standard(2)).sample(2000)
print(f"mean {made.mean():.2f}, deviation {made.std():.2f}")
assert abs(made.mean() - 3) < 0.2
assert abs(made.std() - 0.5) < 0.15
