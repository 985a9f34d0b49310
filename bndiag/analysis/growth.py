"""The path along which a layer's error travels to the output."""

from collections.abc import Collection, Mapping, Sequence

from bndiag.graph.steps import Site, Step


def downstream_paths(
    steps: Sequence[Step], sites: Sequence[Site], ends: Collection[str], part_of: Mapping[str, str]
) -> dict[str, list[str]]:
    """For each layer, the parts on the longest chain from it to one of the values `ends`, itself first."""
    following: dict[str, tuple[int, Step | None]] = dict.fromkeys(ends, (0, None))  # by value
    best_output: dict[str, str] = {}
    for step in reversed(steps):
        live = [name for name in step.outputs if name in following]
        if step.given or not live:
            continue
        best_output[step.name] = max(live, key=lambda name: following[name][0])
        length = following[best_output[step.name]][0] + 1
        following.update({name: (length, step) for name in step.inputs if length > following.get(name, (-1,))[0]})

    paths = {}
    for site in reversed(sites):  # a reused layer keeps the path from its first call
        if site.output in following:
            path, value = [site.layer], site.output
            while (reader := following[value][1]) is not None:
                path.append(part_of.get(reader.name, reader.name))
                value = best_output[reader.name]
            paths[site.layer] = list(dict.fromkeys(path))
    return paths
