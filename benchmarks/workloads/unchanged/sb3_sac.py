"""Stable-Baselines3: SAC on the pendulum."""

from common import finish, scaled
from stable_baselines3 import SAC

model = SAC("MlpPolicy", "Pendulum-v1", seed=0, device="cpu").learn(100 + scaled(3150))
model.save("saved")
finish(model.logger.name_to_value["train/actor_loss"])
