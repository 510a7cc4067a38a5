"""Cost model, solver, scheduler and simulator: plain numbers and graphs."""
