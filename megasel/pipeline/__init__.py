"""Pipeline schedules as lists of actions, which a stage runs and the planner simulates."""
