def as_text(blueprint):
    s = blueprint.strategy
    return f"{blueprint.busy_devices} {s.microbatches} {s.schedule} {s.has_all_cores} {s.shed} {blueprint.simulation.step_time} {blueprint.simulation.peak_memory} tasks {len(blueprint.tasks.tasks)}"
