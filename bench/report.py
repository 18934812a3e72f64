"""The results as Markdown tables."""

FIGURES = ("stall", "durable", "cold", "warm")
LIMIT, TORCH, BLOCKING, JAX = "raw limit", "midrun Checkpointer", "midrun.save", "midrun Checkpointer, JAX"


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def timings(results):
    rows = [[name, *(f"{figures[key]:.3f}" for key in FIGURES)] for name, figures in results.items()]
    return table(["Seconds", "Stall", "Durable", "Cold restore", "Warm restore"], rows)


def duel(results):
    """midrun and one peer. The target is at least 1.25 for all but the stall."""
    ours, theirs = results.values()
    ratios = {key: theirs[key] / ours[key] for key in FIGURES}
    cells = [f"{ratio:.2f}" + " **missed**" * (key != "stall" and ratio < 1.25) for key, ratio in ratios.items()]
    return timings(results) + f"| Times as fast | {' | '.join(cells)} |\n"


def scale(figures):
    rows = [
        [key.capitalize(), f"{value:.2f}" if isinstance(value, float) else f"{value:,}"]
        for key, value in figures.items()
    ]
    return table(["1,024 processes of 1,000 arrays", ""], rows)


def memory(results):
    rows = [[f"{size} MiB", *(f"{extra:.0f}" for extra in cases.values())] for size, cases in results.items()]
    return table(["State", "`save`, MiB", "`load`, MiB", "Background save, MiB"], rows)


def targets(gpt2, many, extra, frameworks):
    """`frameworks` gives each tool's. A restore is compared with the peers that restore into the same one."""

    def best(figure, framework=None):
        peers = [name for name in gpt2 if not name.startswith((LIMIT, "midrun"))]
        return min(gpt2[name][figure] for name in peers if framework in (None, frameworks[name]))

    limit, rows = gpt2[LIMIT], []

    def row(text, most, value):
        values = [value(name) for name in (TORCH, JAX)]
        rows.append([text, f"at most {most:g}", *(f"{v:.2f}" + " **missed**" * (v > most) for v in values)])

    def against_safetensors(figure):
        peers = {TORCH: "safetensors", JAX: "safetensors, JAX"}
        return lambda name: many[name][figure] / many[peers[name]][figure]

    row("Stall / one memcpy", 1.15, lambda name: gpt2[name]["stall"] / limit["stall"])
    row("Durable / raw direct write", 1.1, lambda name: gpt2[name]["durable"] / limit["durable"])
    row("Durable / best peer", 0.8, lambda name: gpt2[name]["durable"] / best("durable"))
    row("Cold restore / raw read", 1.15, lambda name: gpt2[name]["cold"] / limit["cold"])
    row("Cold restore / best peer", 1, lambda name: gpt2[name]["cold"] / best("cold", frameworks[name]))
    row("Warm restore / best peer", 1.35, lambda name: gpt2[name]["warm"] / best("warm", frameworks[name]))
    for figure in FIGURES[1:]:
        row(f"10,000 arrays, {figure} / safetensors", 0.5, against_safetensors(figure))
    for text, value in {
        "Extra MiB of `save` and `load`": max(max(each["save"], each["load"]) for each in extra.values()),
        "Extra MiB of a background save, beyond one copy": max(each["background"] - s for s, each in extra.items()),
    }.items():
        rows.append([text, "under 128", f"{value:.0f}" + " **missed**" * (value >= 128), ""])
    return table(["Figure", "Target", "PyTorch", "JAX"], rows)
