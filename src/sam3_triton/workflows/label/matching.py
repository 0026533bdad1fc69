"""Which of today's files is which of the images that earlier runs met."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

from sam3_triton.workflows.label.sources import Source
from sam3_triton.workflows.label.store import Entry

Key = Callable[[Entry | Source], Hashable]
_SAME_PICTURE: tuple[Key, ...] = (  # the surest first
    lambda image: (image.name, image.page, image.content),
    lambda image: image.pixels and (image.name, image.pixels),  # only its metadata has changed
    lambda image: (image.name.rpartition("/")[2], image.page, image.content),  # moved
    lambda image: (image.page, image.content),  # renamed
    lambda image: image.pixels,
    lambda image: image.version and (image.page, image.version),  # back from being damaged
)


def match(entries: Sequence[Entry], sources: Sequence[Source]) -> dict[Source, Entry]:
    """A source that is not in the result is new."""
    pairs: dict[Source, Entry] = {}
    free = sorted(entries, key=lambda entry: not entry.stamp)  # those last seen come first
    for key in _SAME_PICTURE:
        free = _pair(free, sources, key, pairs)
    # A new picture under a known name is an edit. Not so if the name has stood empty, or most of
    # the folder was emptied and filled again: cameras and frame grabbers use their names over.
    free = [entry for entry in free if entry.stamp]
    edited = dict(pairs)
    _pair(free, sources, lambda image: (image.name, image.page), edited)
    changed = {source.name for source in edited if source not in pairs}
    if len(changed) <= len({source.name for source in pairs}) or len({e.name for e in free}) == 1:
        return edited
    return pairs


def is_same_picture(entry: Entry, source: Source) -> bool:
    if entry.pixels and entry.pixels == source.pixels:
        return True
    return (entry.page, entry.content) == (source.page, source.content)


def _pair(
    entries: list[Entry], sources: Sequence[Source], key: Key, pairs: dict[Source, Entry]
) -> list[Entry]:
    """Add to `pairs`, and return the entries that are left."""
    waiting: dict[Hashable, list[Entry]] = defaultdict(list)
    for entry in reversed(entries):
        if value := key(entry):
            waiting[value].append(entry)
    for source in sources:
        if source not in pairs and (candidates := waiting.get(key(source))):
            pairs[source] = candidates.pop()
    taken = set(pairs.values())
    return [entry for entry in entries if entry not in taken]
