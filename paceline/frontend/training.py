"""Turns the arguments of the calls that a training loop makes into commands for the workers."""

import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

from paceline.checkpoint.names import short_name
from paceline.protocol import Holding, LoadWeights, Sleep, Wake

WeightSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]

_FILE_BYTES = 2**28  # about so much of the pairs is in the host's memory at a time
# What DistributedDataParallel, torch.compile, FSDP and activation checkpointing put into a parameter's name.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")


def sleep(level: int) -> Sleep:
    if level not in (1, 2):
        raise ValueError(f"level must be 1, which keeps the weights, or 2, which discards them, not {level!r}")
    return Sleep(keeps_weights=level == 1)


def wake(tags: Sequence[str] | None) -> Wake:
    known = get_args(Holding)
    wanted: Any = known if tags is None else [tags] if isinstance(tags, str) else tags
    if not isinstance(wanted, list | tuple | set | frozenset) or any(tag not in known for tag in wanted):
        raise ValueError(f"tags must be a list of {' or '.join(map(repr, known))}, not {tags!r}")
    return Wake(frozenset(wanted))


@contextmanager
def loading(source: WeightSource) -> Iterator[LoadWeights]:
    """Pairs become a temporary checkpoint, of which each rank then maps only its own share."""
    if isinstance(source, str | os.PathLike):
        folder = Path(source).expanduser()
        yield LoadWeights(str(folder.absolute()) if folder.exists() else os.fspath(source))
        return
    if not isinstance(source, Iterable):
        raise ValueError(
            f"source must be a checkpoint, or pairs as from named_parameters(), not a {type(source).__name__}"
        )
    with tempfile.TemporaryDirectory(prefix="paceline-weights-") as name:
        _save(source.items() if isinstance(source, Mapping) else source, Path(name))
        yield LoadWeights(name, from_pairs=True)


def _save(pairs: Iterable[Any], folder: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    files: dict[str, str] = {}
    for number, tensors in enumerate(_portions(pairs)):
        try:
            save_file(tensors, folder / f"{number}.safetensors")
        except SafetensorError as error:
            raise OSError(f"the weights cannot be written to {folder}, which TMPDIR chooses: {error}") from None
        files |= dict.fromkeys(tensors, f"{number}.safetensors")
    if not files:
        raise ValueError("source gave no tensors: an iterator, such as named_parameters(), can be used only once")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def _portions(pairs: Iterable[Any]) -> Iterator[dict[str, Any]]:
    portion, num_bytes, seen = {}, 0, set()
    for pair in pairs:
        name, tensor = _copied(pair)
        if short_name(name) in seen:
            raise ValueError(f"source gives {name} twice")
        seen.add(short_name(name))
        portion[name], num_bytes = tensor, num_bytes + tensor.nbytes
        if num_bytes >= _FILE_BYTES:
            yield portion
            portion, num_bytes = {}, 0
    if portion:
        yield portion


def _copied(pair: Any) -> tuple[str, Any]:
    """At once, because a trainer that gathers its shards may use the same memory for the next tensor."""
    import torch

    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise ValueError(f"source must give (name, tensor) pairs, but it gave a {type(pair).__name__}")
    name, tensor = pair
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} is a {type(tensor).__name__}, not a tensor")
    if hasattr(tensor, "full_tensor"):
        raise ValueError(f"{name} is sharded: give its full_tensor()")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"{name} has no dense values: it is sparse, or on the meta device")
    if tensor.is_floating_point() and tensor.itemsize > 1 and not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")
    return _WRAPPERS.sub("", name), tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
