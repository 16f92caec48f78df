"""Stable-Baselines3's PPO on CartPole. Usage: sb3_ppo.py [steps] [--eager]"""

import sys
from typing import Any

import torch
from stable_baselines3 import PPO
from torch.nn import functional as F

import opweave


class ScheduledPPO(PPO):
    """PPO's own `train` loops over NumPy's batches. This one has no `target_kl` or value clipping."""

    def train(self) -> None:
        self.policy.set_training_mode(True)
        self._update_learning_rate(self.policy.optimizer)
        for _ in range(self.n_epochs):
            for batch in self.rollout_buffer.get(self.batch_size):
                loss = self.update(batch, self.clip_range(self._current_progress_remaining))
        self.logger.record("train/loss", loss)

    @opweave.compile
    def update(self, batch: Any, limit: float) -> float:
        values, log_probability, entropy = self.policy.evaluate_actions(
            batch.observations, batch.actions.long().flatten()
        )
        advantages = (batch.advantages - batch.advantages.mean()) / (batch.advantages.std() + 1e-8)
        ratio = (log_probability - batch.old_log_prob).exp()
        gain = torch.min(advantages * ratio, advantages * ratio.clamp(1 - limit, 1 + limit)).mean()
        loss = self.vf_coef * F.mse_loss(values.flatten(), batch.returns) - gain - self.ent_coef * entropy.mean()
        self.policy.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        return loss.item()


steps, is_eager = int(sys.argv[1]) if len(sys.argv) > 1 else 50_000, "--eager" in sys.argv
model = (PPO if is_eager else ScheduledPPO)("MlpPolicy", "CartPole-v1", seed=0, device="cpu").learn(steps)
if not is_eager:
    print(model.update.report())
