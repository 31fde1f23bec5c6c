"""Putting a save back into live objects. Everything is read and checked first, so that damage changes nothing."""

import collections
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from luciola.checkpoint import _optimizer
from luciola.checkpoint._contents import rank_prefix
from luciola.checkpoint._encode import is_mapping
from luciola.checkpoint._errors import CheckpointError
from luciola.checkpoint._hfai import read_hfai
from luciola.checkpoint._optimizer import wrapper_prefix
from luciola.checkpoint._own_state import object_state, set_gradients, set_object_state, set_random_state, split_id
from luciola.checkpoint._reader import Reader
from luciola.distributed._channel import Channel


@dataclasses.dataclass
class Restored:
    others: dict[str, Any]
    states: dict[str, Any] = dataclasses.field(default_factory=dict)  # by slot, or by the name of a rank's own object
    ranks: int | None = None  # how many saved their own state
    random: dict[str, Any] | None = None
    gradients: dict[str, Any] = dataclasses.field(default_factory=dict)


def _rewrapped(state: Any, old: str, new: str) -> Any:
    """A state dict whose keys start with `old`, for a model whose keys start with `new`."""
    if old == new:
        return state
    renamed: Any = collections.OrderedDict((new + key[len(old) :], value) for key, value in state.items())
    versions = {f"{path}." if path else "": value for path, value in getattr(state, "_metadata", {}).items()}
    renamed._metadata = {
        (new + path[len(old) :])[:-1]: value for path, value in versions.items() if path.startswith(old)
    }
    return renamed


def _bare_keys(state: Any) -> list[str]:
    keys = list(state) if isinstance(state, Mapping) and all(isinstance(key, str) for key in state) else []
    start = len(wrapper_prefix(keys))
    return [key[start:] for key in keys]


class Target:
    """The live objects that a save goes into.

    Making it is collective, and asks each for its state just once, since that may be collective too.
    """

    def __init__(self, channel: Channel, slots: dict[str, Any], objects: dict[str, Any]) -> None:
        self.rank, self.size, self.slots, self.objects = channel.rank, channel.size, slots, objects
        self.states = channel.together(lambda: {name: object_state(item) for name, item in (slots | objects).items()})
        self.names = _optimizer.parameter_names(slots)
        own = {slot: _bare_keys(self.states[slot]) for slot in slots}
        # For each slot, the keys that only other ranks have, as in a pipeline.
        self.foreign = {
            slot: set(keys) - set(own.get(slot, ())) for slot, keys in channel.decide(lambda: own, _unite).items()
        }

    def missing_from(self, restored: Restored, save: Path) -> list[str]:
        """The objects for which the save has no state. For a model, that is an error."""
        missing = [name for name in self.slots | self.objects if name not in restored.states]
        if any(name.startswith("model/") for name in missing):
            raise CheckpointError(f"{save} holds fewer models than were given. Pass those that it was saved with.")
        return [name.removeprefix("object/") for name in missing]

    def apply(self, restored: Restored) -> None:
        # Optimizers after the objects, since a scheduler may set the learning rate as it loads.
        for name, item in (self.objects | self.slots).items():
            if name in restored.states:
                set_object_state(item, restored.states[name])
        saved = restored.gradients
        gradients = {item: saved[name].to(item.device) for item, name in self.names.items() if name in saved}
        set_gradients(self.slots.values(), gradients)
        if restored.random is not None:
            set_random_state(restored.random)


def _unite(reports: list[dict[str, list[str]]]) -> dict[str, list[str]]:
    slots = {slot for report in reports for slot in report}
    return {slot: list({key for report in reports for key in report.get(slot, ())}) for slot in slots}


def _read_model(reader: Reader, tree: Any, target: Target, slot: str, own_buffers: Any) -> Any:
    item, live, foreign = target.slots[slot], target.states[slot], target.foreign[slot]
    if not (is_mapping(tree) and _bare_keys(live) and all(isinstance(key, str) for key, _ in tree["dict"])):
        return reader.decode(tree, live)
    old, new = wrapper_prefix(key for key, _ in tree["dict"]), wrapper_prefix(live)
    replacements = dict(own_buffers["dict"]) if own_buffers else {}
    pairs = [
        [key, replacements.get(key[len(old) :], node)] for key, node in tree["dict"] if key[len(old) :] not in foreign
    ]
    # A module copies its state to where it belongs. Another kind of object may keep what it is given.
    place = "cpu" if isinstance(item, torch.nn.Module) else None
    return _rewrapped(reader.decode(tree | {"dict": pairs}, _rewrapped(live, new, old), place), old, new)


def _read_optimizer(reader: Reader, tree: Any, target: Target, slot: str) -> Any:
    live, nodes = target.states[slot], dict(tree["dict"])
    parameters = _optimizer.parameters_of(target.slots[slot], live, target.names)
    if parameters is None:
        return _optimizer.by_number(reader.decode(tree))
    states = dict(nodes.pop("state")["dict"])
    stored = {key: reader.decode(node) for key, node in nodes.items()}
    wanted = _optimizer.stored_names(stored["param_groups"], parameters)
    stored["state"] = {}
    for number, name in wanted.items():
        node: Any = states.get(name)
        if is_mapping(node):
            like = {key: parameters[number][1] for key, _ in node["dict"] if isinstance(key, str) and key != "step"}
            stored["state"][name] = reader.decode(node, like, "cpu")
        elif name in states:
            stored["state"][name] = reader.decode(node, parameters[number][1], "cpu")
    return _optimizer.for_live(stored, live, wanted)


def _read_gradients(reader: Reader, target: Target, own: dict[str, Any]) -> dict[str, Any]:
    """This rank's, or for a parameter that another rank had under another split, that rank's."""
    others = [] if own.get("split") == split_id(target.names) else reader.manifest["ranks"]
    nodes = {name: node for rank in (*others, own) for name, node in _pairs(rank, "gradients")}
    return {name: reader.decode(nodes[name], item, "cpu") for item, name in target.names.items() if name in nodes}


def _pairs(own: dict[str, Any], key: str) -> list[Any]:
    return own[key]["dict"] if key in own else []


def read_ours(save: Path, target: Target) -> Restored:
    with Reader(save) as reader:
        manifest, ranks = reader.manifest, reader.manifest["ranks"]
        own: dict[str, Any] = ranks[target.rank] if target.rank < len(ranks) else {**ranks[0], "random": None}
        buffers = dict(_pairs(own, "buffers")) if len(ranks) == target.size else {}
        restored = Restored(reader.decode(manifest["others"]), ranks=len(ranks) if "random" in own else None)
        for slot, stored in manifest["slots"].items():
            if slot in target.slots and stored["is_by_name"]:
                restored.states[slot] = _read_optimizer(reader, stored["tree"], target, slot)
            elif slot in target.slots:
                restored.states[slot] = _read_model(reader, stored["tree"], target, slot, buffers.get(slot))
        for name, node in _pairs(own, "objects"):
            if name in target.objects:
                restored.states[name] = reader.decode(node, target.states[name])
        restored.random, restored.gradients = reader.decode(own.get("random")), _read_gradients(reader, target, own)
        for rank in range(target.rank, len(ranks), target.size):
            reader.check_shard(rank)
            reader.check_unread(rank_prefix(rank))
    return _with_states_among_others(restored, target)


def _with_states_among_others(restored: Restored, target: Target) -> Restored:
    """`save` and hfai keep a scheduler's state, say, among the other values, under its name."""
    for name in target.states:
        if (keyword := name.removeprefix("object/")) in restored.others:
            restored.states.setdefault(name, restored.others[keyword])
    return restored


def read_theirs(folder: Path, target: Target) -> Restored:
    restored = Restored(read_hfai(folder))
    for role in ("model", "optimizer"):
        for index, stored in enumerate(restored.others.pop(role)):
            if (slot := f"{role}/{index}") in target.slots:
                restored.states[slot] = _rewrapped(stored, wrapper_prefix(stored), wrapper_prefix(target.states[slot]))
    return _with_states_among_others(restored, target)
