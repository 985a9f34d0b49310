"""The path along which a step's error travels to the output."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from bndiag.graph.steps import Site, Step


class _Paths(Mapping[str, list[str]]):
    """A path is made when it is asked for, since all of them together grow with the square of the model's depth.

    `starts` gives each part's output, and `onward` the part that reads a value, with that part's output.
    """

    def __init__(self, starts: Mapping[str, str], onward: Mapping[str, tuple[str, str]]) -> None:
        self._starts, self._onward = starts, onward

    def __getitem__(self, part: str) -> list[str]:
        path, value = [part], self._starts[part]
        while value in self._onward:
            reader, value = self._onward[value]
            path.append(reader)
        return list(dict.fromkeys(path))

    def __iter__(self) -> Iterator[str]:
        return iter(self._starts)

    def __len__(self) -> int:
        return len(self._starts)


def downstream_paths(
    steps: Sequence[Step], sites: Sequence[Site], ends: Collection[str], part_of: Mapping[str, str]
) -> Mapping[str, list[str]]:
    """Maps each part to the longest chain of parts from it to one of the values `ends`, starting with itself."""
    following: dict[str, tuple[int, Step | None]] = dict.fromkeys(ends, (0, None))  # by value
    best_output: dict[str, str] = {}
    for step in reversed(steps):
        live = [name for name in step.outputs if name in following]
        if step.given or not live:
            continue
        best_output[step.name] = max(live, key=lambda name: following[name][0])
        length = following[best_output[step.name]][0] + 1
        following.update({name: (length, step) for name in step.inputs if length > following.get(name, (-1,))[0]})

    starts = {step: value for step, value in best_output.items() if step not in part_of}
    # A reused layer keeps the path from its first call.
    starts |= {site.layer: site.output for site in reversed(sites) if site.output in following}
    onward = {
        value: (part_of.get(reader.name, reader.name), best_output[reader.name])
        for value, (_, reader) in following.items()
        if reader is not None
    }
    return _Paths(starts, onward)
