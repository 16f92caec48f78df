"""Stable-Baselines3's SAC on Pendulum. Usage: sb3_sac.py [steps] [--eager]"""

import sys
from types import SimpleNamespace

from stable_baselines3 import SAC

import opweave


class ScheduledSAC(SAC):
    update = opweave.compile(SAC.train)

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        """Sampling is NumPy's work, so it happens here, and SAC's own `train` is handed the batch."""
        buffer = self.replay_buffer
        for _ in range(gradient_steps):
            batch = buffer.sample(batch_size, env=self._vec_normalize_env)
            self.replay_buffer = SimpleNamespace(sample=lambda *_, batch=batch, **__: batch)
            try:
                self.update(1, batch_size)
            finally:
                self.replay_buffer = buffer


steps, is_eager = int(sys.argv[1]) if len(sys.argv) > 1 else 5000, "--eager" in sys.argv
model = (SAC if is_eager else ScheduledSAC)("MlpPolicy", "Pendulum-v1", seed=0, device="cpu").learn(steps)
if not is_eager:
    print(model.update.report())
