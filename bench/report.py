"""The results as Markdown tables."""

FIGURES = {"stall": "Stall", "durable": "Durable", "cpu": "CPU time", "cold": "Cold restore", "warm": "Warm restore"}
LIMIT, TORCH, JAX = "raw limit", "midrun Checkpointer", "midrun Checkpointer, JAX"


def table(header, rows):
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def timings(results, figures=FIGURES):
    rows = [[name, *(f"{each[key]:.3f}" for key in figures)] for name, each in results.items()]
    return table(["Seconds", *(FIGURES[key] for key in figures)], rows)


def best(results, figure, among=lambda name: True):
    """The least that any peer took, at any settings."""
    peers = (name for name in results if not name.startswith((LIMIT, "midrun")) and among(name))
    return min(results[name][figure] for name in peers)


def to_best(results, figure):
    """For a case in which midrun comes first, and only once."""
    return next(iter(results.values()))[figure] / best(results, figure)


def duel(results):
    figures = [key for key in next(iter(results.values())) if key != "cpu"]
    cells = [f"{to_best(results, key):.2f}" for key in figures]
    return timings(results, figures) + f"| midrun / the best peer | {' | '.join(cells)} |\n"


def scale(results):
    def cell(value):
        return f"{value:.2f}" if isinstance(value, float) else f"{value:,}"

    rows = [[key.capitalize(), *(cell(each[key]) for each in results.values())] for key in results[max(results)]]
    return table(["Processes, of 1,000 arrays each", *map(cell, results)], rows)


def memory(results):
    rows = [[f"{size} MiB", *(f"{extra:.0f}" for extra in cases.values())] for size, cases in results.items()]
    return table(["State", "`save`, MiB", "`load`, MiB", "Background save, MiB"], rows)


def is_jax(name):
    return "JAX" in name or "Orbax" in name


def targets(results):
    """A restore is compared with the peers that restore into the same framework, and a save with all."""
    gpt2, many, extra, rows = results["gpt2"], results["many"], results["memory"], []

    def row(text, most, *values):
        cells = ["" if v is None else f"{v:.3g}" + " **missed**" * bool(v > most) for v in (*values, None)[:2]]
        rows.append([text, f"{most:g}", *cells])

    def both(text, most, case, figure, theirs):
        row(text, most, *(case[name][figure] / theirs(name, figure) for name in (TORCH, JAX)))

    def raw(name, figure):
        return gpt2[LIMIT][figure]

    def any_peer(name, figure):
        return best(gpt2, figure)

    def same_framework(name, figure):
        return best(gpt2, figure, lambda peer: is_jax(peer) == is_jax(name))

    def safetensors(name, figure):
        return best(many, figure, lambda peer: peer.startswith("safetensors") and is_jax(peer) == is_jax(name))

    both("1.5 GB, stall / one memcpy", 1.15, gpt2, "stall", raw)
    both("1.5 GB, durable / raw direct write", 1.1, gpt2, "durable", raw)
    both("1.5 GB, durable / best peer", 0.8, gpt2, "durable", any_peer)
    both("1.5 GB, CPU time of a save / best peer", 0.5, gpt2, "cpu", any_peer)
    both("1.5 GB, cold restore / raw read", 1.15, gpt2, "cold", raw)
    both("1.5 GB, cold restore / best peer", 1, gpt2, "cold", same_framework)
    both("1.5 GB, warm restore / best peer", 1.2, gpt2, "warm", same_framework)
    for figure, text, most in (("durable", "durable", 0.6), ("cold", "cold restore", 1), ("warm", "warm restore", 1)):
        both(f"10,000 arrays, {text} / safetensors", most, many, figure, safetensors)
    row("1% changed, durable / best peer", *results["shared"][1][1:3])
    row(
        "Stall with a local tier and a slow store / with no store",
        1.1,
        results["tier"]["Local tier"] / results["tier"]["No store"],
    )
    for text, cases in {
        "2 processes": ("fsdp2", "jax2"),
        "8 processes": ("fsdp2x8",),
        "A bucket 30 ms away": ("s3",),
    }.items():
        row(f"{text}, durable / best peer", 0.8, *(to_best(results[case], "durable") for case in cases))
        row(f"{text}, warm restore / best peer", 0.8, *(to_best(results[case], "warm") for case in cases))
    few, *_, most = (each["seconds to plan and commit"] / count for count, each in results["scale"].items())
    row("Process 0's time per process to plan and commit, with 1,024 processes / with 64", 1, most / few)
    row("Extra MiB of `save` and `load`", 128, max(max(each["save"], each["load"]) for each in extra.values()))
    row(
        "Extra MiB of a background save, beyond one copy", 128, max(each["background"] - s for s, each in extra.items())
    )
    return table(["Figure", "Target, at most", "PyTorch", "JAX"], rows)


def plot(results):
    """As Mermaid. Each tool is shown at its fastest settings."""
    fastest = {}
    for name, figures in results["gpt2"].items():
        if name != "midrun.save" and not name.startswith(LIMIT):
            tool = name.split(",")[0].removesuffix(" Checkpointer") + " (JAX)" * is_jax(name)
            fastest[tool] = min(figures["durable"], fastest.get(tool, figures["durable"]))
    names = sorted(fastest, key=fastest.get)
    return "\n".join(
        [
            "```mermaid",
            "xychart-beta horizontal",
            '    title "Until 1.5 GB is durable, with each tool at its fastest settings"',
            "    x-axis [" + ", ".join(f'"{name}"' for name in names) + "]",
            f'    y-axis "Seconds" 0 --> {int(max(fastest.values())) + 1}',
            "    bar [" + ", ".join(f"{fastest[name]:.2f}" for name in names) + "]",
            "```",
        ]
    )
