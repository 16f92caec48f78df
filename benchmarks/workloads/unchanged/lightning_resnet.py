"""ResNet-18 under Lightning, on made-up images, with validation."""

import lightning
import torch
from common import finish, scaled
from torch.utils.data import DataLoader, TensorDataset
from transformers import ResNetConfig, ResNetForImageClassification


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=10)
        self.network = ResNetForImageClassification(config)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(batch[0]).logits, batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.001, momentum=0.9, weight_decay=5e-4)


lightning.seed_everything(0)
labels = torch.randint(10, (1100,))
images = torch.randn(1100, 3, 64, 64) + 0.05 * torch.randn(10, 3, 64, 64)[labels]
training = DataLoader(TensorDataset(images[:1000], labels[:1000]), 32, shuffle=True)
trainer = lightning.Trainer(accelerator="cpu", max_steps=scaled(195), logger=False, enable_checkpointing=False)
trainer.fit(Classifier(), training, DataLoader(TensorDataset(images[1000:], labels[1000:]), 50))
trainer.save_checkpoint("saved.pt")
finish(trainer.callback_metrics.get("loss", 0))
