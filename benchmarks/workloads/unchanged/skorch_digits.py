"""skorch: a small convolutional network on scikit-learn's digits."""

import torch
from common import finish, scaled
from sklearn.datasets import load_digits
from skorch import NeuralNetClassifier
from torch import nn

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.images.repeat(3, 1).repeat(3, 2)[:, None] / 16, dtype=torch.float32).numpy()
features = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
head = nn.Flatten(), nn.Linear(1024, 100), nn.ReLU(), nn.Dropout(0.5), nn.Linear(100, 10), nn.Softmax(-1)
net = NeuralNetClassifier(nn.Sequential(*features, *head), max_epochs=scaled(100), lr=2e-4, optimizer=torch.optim.Adam)
net.fit(images, digits.target)
torch.save(net.module_, "saved.pt")
finish(net.history[-1, "train_loss"])
