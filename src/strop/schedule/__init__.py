"""How to compute it: schedules as data, the spaces they come from, and lowering to loops."""
