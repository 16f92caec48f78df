"""Optuna: 15 short trials of a multi-layer perceptron, each with its own depth, widths and optimizer."""

import optuna
import torch
from common import finish, scaled
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

digits = load_digits()
x = torch.tensor(digits.images.repeat(3, 1).repeat(3, 2) / 16, dtype=torch.float32).flatten(1)
y = torch.tensor(digits.target)


def objective(trial: optuna.Trial) -> float:
    layers: list[nn.Module] = []
    width = x.shape[1]
    for number in range(trial.suggest_int("layers", 1, 3)):
        following = trial.suggest_int(f"units {number}", 32, 512)
        layers += [
            nn.Linear(width, following),
            nn.ReLU(),
            nn.Dropout(trial.suggest_float(f"dropout {number}", 0.2, 0.5)),
        ]
        width = following
    model = nn.Sequential(*layers, nn.Linear(width, 10))
    kind = getattr(torch.optim, trial.suggest_categorical("optimizer", ["Adam", "RMSprop", "SGD"]))
    optimizer = kind(model.parameters(), trial.suggest_float("lr", 1e-5, 1e-3, log=True))
    for _ in range(scaled(50)):
        for inputs, labels in DataLoader(TensorDataset(x[:1536], y[:1536]), 128, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    torch.save(model, "saved.pt")
    with torch.no_grad():
        return nn.functional.cross_entropy(model.eval()(x[1536:]), y[1536:]).item()


torch.manual_seed(0)
study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
study.optimize(objective, n_trials=15)
finish(study.best_value)
