"""The graph, costs, plan and timeline that every other part shares. Internal."""
