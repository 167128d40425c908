"""The one traversal of nested values: samples, batches, outputs and structured state.

A leaf is named by its path, as in `x`, `0` or `meta.id`. A value that is no container is the leaf `value`.
A list of plain numbers or strings is one leaf, since its length is data and not structure.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

from noether_base.containers import graphs, objects, tensordicts
from noether_base.internals import pytree_node, script_class_name

ROOT = "value"
_SCALARS = (bool, int, float, str, bytes, np.generic, type(None))
_ATOMS = (torch.Tensor, np.ndarray, *_SCALARS)


@dataclasses.dataclass(frozen=True)
class Container:
    """How to take one type of container apart, and how to make a copy of it that holds other children."""

    matches: Callable[[Any], bool]
    children: Callable[[Any], Mapping[Any, Any]]
    rebuild: Callable[[Any, dict[Any, Any]], Any]


def _rebuild_mapping(old: Mapping[Any, Any], children: dict[Any, Any]) -> Any:
    if type(old) is dict or not isinstance(old, MutableMapping):
        return children
    new = copy.copy(old)
    for key, child in children.items():
        new[key] = child
    return new


def _is_sequence(value: Any) -> bool:
    if isinstance(value, tuple):
        return not (value and all(isinstance(item, str) for item in value))  # torch collates strings into a tuple
    return isinstance(value, list) and not all(isinstance(item, _SCALARS) for item in value)


def is_metatensor(value: Any, name: str) -> bool:
    if isinstance(value, torch.ScriptObject):
        return script_class_name(value).endswith(f"metatensor.{name}")
    return type(value).__name__ == name and type(value).__module__.startswith("metatensor")


def _metatensor_class(old: Any, name: str) -> Any:
    return getattr(torch.classes.metatensor, name) if isinstance(old, torch.ScriptObject) else type(old)


def _labels_beside(values: Any, labels: Any) -> Any:
    return labels.to(values.device) if isinstance(values, torch.Tensor) else labels


def _rebuild_block(old: Any, children: dict[Any, Any]) -> Any:
    values = children["values"]
    samples, *components, properties = (
        _labels_beside(values, labels) for labels in (old.samples, *old.components, old.properties)
    )
    block = _metatensor_class(old, "TensorBlock")(values, samples, components, properties)
    for name, _ in old.gradients():
        block.add_gradient(name, children[name])
    return block


def _rebuild_map(old: Any, children: dict[Any, Any]) -> Any:
    blocks = list(children.values())
    keys = _labels_beside(blocks[0].values, old.keys) if blocks else old.keys
    new = _metatensor_class(old, "TensorMap")(keys, blocks)
    for key, text in old.info().items():
        new.set_info(key, text)
    return new


def _is_pytree(value: Any) -> bool:
    if pytree_node(type(value)) is None:
        return False
    return not (isinstance(value, Sequence) and all(isinstance(item, _SCALARS) for item in value))


def _pytree_children(value: Any) -> dict[Any, Any]:
    node = pytree_node(type(value))
    if node.flatten_with_keys_fn is None:
        return dict(enumerate(node.flatten_fn(value)[0]))
    # The key is a MappingKey, a GetAttrKey or a SequenceKey.
    keyed = enumerate(node.flatten_with_keys_fn(value)[0])
    return {getattr(key, "key", getattr(key, "name", position)): child for position, (key, child) in keyed}


def _rebuild_pytree(old: Any, children: dict[Any, Any]) -> Any:
    node = pytree_node(type(old))
    return node.unflatten_fn(list(children.values()), node.flatten_fn(old)[1])


def _is_of_a_library(value: Any) -> bool:
    return graphs.is_graph(value) or tensordicts.is_tensordict(value)


def _attributes(value: Any) -> dict[str, Any]:
    return objects.children(value, _is_of_a_library)


_GRAPH = Container(graphs.is_graph, graphs.children, graphs.rebuild)
_OBJECT = Container(lambda v: bool(_attributes(v)), _attributes, objects.rebuild)
_CONTAINERS = [
    Container(tensordicts.is_tensordict, tensordicts.children, tensordicts.rebuild),
    Container(lambda v: isinstance(v, Mapping), lambda v: v, _rebuild_mapping),
    Container(
        lambda v: isinstance(v, tuple) and hasattr(v, "_fields"),
        lambda v: v._asdict(),
        lambda old, children: type(old)._make(children.values()),
    ),
    Container(_is_sequence, lambda v: dict(enumerate(v)), lambda old, children: type(old)(list(children.values()))),
    Container(
        lambda v: dataclasses.is_dataclass(v) and not isinstance(v, type) and not tensordicts.is_wrapped(v),
        lambda v: {field.name: getattr(v, field.name) for field in dataclasses.fields(v)},
        objects.rebuild,
    ),
    Container(
        lambda v: is_metatensor(v, "TensorBlock"),
        lambda v: {"values": v.values, **dict(v.gradients())},
        _rebuild_block,
    ),
    Container(lambda v: is_metatensor(v, "TensorMap"), lambda v: dict(enumerate(v.blocks())), _rebuild_map),
    _GRAPH,
    Container(_is_pytree, _pytree_children, _rebuild_pytree),
    _OBJECT,
]


def register_container(container: Container) -> Callable[[], None]:
    """Teach every traversal a new type, ahead of the built-in ones. Returns the function that undoes it."""
    _CONTAINERS.insert(0, container)
    return lambda: _CONTAINERS.remove(container)


def _container_of(value: Any) -> Container | None:
    if isinstance(value, _ATOMS):
        return None
    for container in _CONTAINERS:
        if container.matches(value):
            return container
    return None


def is_object(value: Any) -> bool:
    """Whether it is a graph or a plain object, which code may take as one thing though it has children."""
    container = _container_of(value)
    return container is _GRAPH or container is _OBJECT


def children(value: Any) -> Mapping[Any, Any] | None:
    """The direct children of a container by key, field name or position; `None` for a leaf."""
    container = _container_of(value)
    return None if container is None else container.children(value)


def rebuild(old: Any, new_children: dict[Any, Any]) -> Any:
    """A container like `old` that holds `new_children`."""
    container = _container_of(old)
    if container is None:
        raise TypeError(f"{type(old).__name__} is not a container")
    return container.rebuild(old, new_children)


def _walk(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    inside = children(value)
    if inside is None:
        yield name or ROOT, value
        return
    for key, child in inside.items():
        yield from _walk(child, f"{name}.{key}" if name else str(key))


def leaves(tree: Any) -> dict[str, Any]:
    return dict(_walk(tree, ""))


def tensors(tree: Any) -> dict[str, torch.Tensor]:
    return {name: leaf for name, leaf in _walk(tree, "") if isinstance(leaf, torch.Tensor)}


def map_named(
    function: Callable[[str, Any], Any], tree: Any, name: str = "", is_leaf: Callable[[Any], bool] | None = None
) -> Any:
    """A copy of the tree with `function(name, leaf)` in place of each leaf. `is_leaf` keeps containers whole."""
    container = _container_of(tree)
    if container is None or (is_leaf is not None and is_leaf(tree)):
        return function(name or ROOT, tree)
    mapped = {
        key: map_named(function, child, f"{name}.{key}" if name else str(key), is_leaf)
        for key, child in container.children(tree).items()
    }
    return container.rebuild(tree, mapped)


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return map_named(lambda _, leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def replace(tree: Any, replacements: Mapping[str, Any]) -> Any:
    """A copy of the tree with the named leaves replaced."""
    return map_named(lambda name, leaf: replacements.get(name, leaf), tree)


def clone(tree: Any) -> Any:
    """A copy that shares no memory and no autograd graph with the tree."""

    def copy_leaf(_: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.detach().clone().requires_grad_(leaf.is_leaf) if leaf.requires_grad else leaf.clone()
        return leaf if isinstance(leaf, (*_SCALARS, torch.ScriptObject)) else copy.deepcopy(leaf)

    return map_named(copy_leaf, tree)


def move(tree: Any, device: torch.device | str, *, non_blocking: bool = False) -> Any:
    """The tree on a device. Objects with their own `.to()` move themselves, and other values ride along."""

    def move_leaf(_: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_named(move_leaf, tree, is_leaf=lambda each: hasattr(each, "to") and _container_of(each) is _OBJECT)
