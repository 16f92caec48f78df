"""PPO on CartPole in one file. The loop calls only the agent's two submodules."""

import gymnasium
import torch
from common import finish, scaled
from torch import nn
from torch.distributions import Categorical

ENVIRONMENTS, STEPS = 4, 128


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


torch.manual_seed(0)
environments = gymnasium.make_vec("CartPole-v1", ENVIRONMENTS, vectorization_mode="sync")
agent = nn.ModuleDict({"actor": network(2), "critic": network(1)})
optimizer = torch.optim.Adam(agent.parameters(), 2.5e-4, eps=1e-5)
seen = torch.as_tensor(environments.reset(seed=0)[0])
for _ in range(scaled(560)):
    rows = []
    with torch.no_grad():
        for _ in range(STEPS):
            policy = Categorical(logits=agent.actor(seen))
            action = policy.sample()
            following, reward, ended, cut, _ = environments.step(action.numpy())
            outcome = torch.as_tensor(reward, dtype=torch.float32), torch.as_tensor(~(ended | cut))
            rows.append((seen, action, policy.log_prob(action), agent.critic(seen).flatten(), *outcome))
            seen = torch.as_tensor(following)
        states, actions, old, values, rewards, goes_on = map(torch.stack, zip(*rows, strict=True))
        advantages, later, later_value = torch.zeros_like(rewards), 0, agent.critic(seen).flatten()
        for at in reversed(range(STEPS)):
            later = rewards[at] - values[at] + 0.99 * goes_on[at] * (later_value + 0.95 * later)
            advantages[at], later_value = later, values[at]
    data = [part.flatten(0, 1) for part in (states, actions, old, advantages, advantages + values)]
    for chosen in torch.cat([torch.randperm(STEPS * ENVIRONMENTS) for _ in range(4)]).split(128):
        state, action, before, advantage, target = (part[chosen] for part in data)
        policy = Categorical(logits=agent.actor(state))
        ratio, advantage = (policy.log_prob(action) - before).exp(), (advantage - advantage.mean()) / advantage.std()
        loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage).mean() - 0.01 * policy.entropy().mean()
        loss = loss + 0.25 * (agent.critic(state).flatten() - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
        optimizer.step()
torch.save(agent, "saved.pt")
finish(loss.item())
