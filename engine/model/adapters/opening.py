"""Opens adapters in the head: pins each one's revision, refuses what cannot run on this model, and takes its digest."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ...errors import StartError
from ..factors import Factors
from ..families.unsupported import UnsupportedError
from ..files import ModelFiles
from ..tensors import TensorTable
from .adapter import Adapter
from .settings import Settings, read_settings
from .stored import WEIGHTS, Projections, digest_of, read_factors

_CONFIG = "adapter_config.json"


def open_adapters(sources: Mapping[str, str], table: TensorTable) -> dict[str, Adapter]:
    """`sources` has a folder or a hub id for each name. Anything wrong is a StartError that names the cause."""
    projections = Projections(table)
    adapters = {}
    for name, source in sources.items():
        try:
            adapters[name] = _open(source, projections)
        except UnsupportedError as error:
            raise StartError(f"the adapter {name!r} {error}") from None
        except StartError as error:
            raise StartError(f"the adapter {name!r} cannot be used: {error}") from None
        except re.error as error:
            raise StartError(f"the adapter {name!r} has a bad regex in its {_CONFIG}: {error.pattern!r}") from None
    return adapters


def _open(source: str, projections: Projections) -> Adapter:
    files = ModelFiles.resolve(source, revision=None, config_file=_CONFIG)
    settings = read_settings(files.require(_CONFIG))
    factors = read_factors(_find_weights(files), projections)
    if not factors:
        raise StartError(f"its {WEIGHTS} has no factors for the text model")
    for module, pair in factors.items():
        _check(module, pair, settings, projections)
    scales = {module: settings.scale_of(module) for module in factors}
    if not all((pair.b * scales[module]).isfinite().all() for module, pair in factors.items()):
        raise StartError("its lora_alpha is not a finite number, or is too large")
    return Adapter(digest_of(factors, scales), source, files.revision, files.folder, scales)


def _find_weights(files: ModelFiles) -> Path:
    path = files.find(WEIGHTS)
    if path is not None:
        return path
    if files.unchecked:
        raise StartError(f"its {WEIGHTS} is not cached, and the hub cannot be reached")
    raise StartError(
        f"{files.name} has no {WEIGHTS}. A pickled adapter_model.bin is never loaded: save it again as safetensors"
    )


def _check(module: str, factors: Factors, settings: Settings, projections: Projections) -> None:
    rank = settings.rank_of(module)
    for (layer, _), tensor in projections.behind(module).items():
        if settings.leaves_out(module, layer):
            raise StartError(
                f"it has factors for {module}, which target_modules, exclude_modules or layers_to_transform leaves out"
            )
        num_outputs, num_inputs = replace(tensor, transposed=False).stored_shape
        shapes = (tuple(factors.a.shape), tuple(factors.b.shape))
        expected = ((rank, num_inputs), (num_outputs, rank))
        if shapes != expected:
            raise StartError(
                f"the factors of {module} have the shapes {shapes}, but this model and a rank of {rank} imply "
                f"{expected}: was it trained on another model?"
            )
    if not (factors.a.isfinite().all() and factors.b.isfinite().all()):
        raise StartError(f"the factors of {module} are not all finite numbers")
