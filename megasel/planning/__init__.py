"""From flags to a plan: trace and time the model's parts, then solve for each stage."""
