"""Cuts a model's layers into the stages of `pipeline_parallel`. Importing this does not load torch."""

from itertools import accumulate, pairwise

from ..errors import StartError
from .spec import AttentionSpec, ModelSpec
from .tensors import HEAD

_HEAD_SHARE = 0.5  # of its weights, that the last stage is let off in layers: only sampled tokens meet the head


def split_into_stages(model: ModelSpec, num_stages: int) -> list[range]:
    """Each stage's layers, with about equal weights. Raises StartError if the model cannot be cut so."""
    num_layers = len(model.layers)
    if num_stages == 1:
        return [range(num_layers)]
    if model.has_state:
        raise StartError(
            f"pipeline_parallel is {num_stages}, which is not implemented for a model with a recurrent state: "
            "use tensor_parallel"
        )
    if num_stages > num_layers:
        raise StartError(f"pipeline_parallel is {num_stages}, but the model has only {num_layers} layers")
    stages = [range(start, stop) for start, stop in pairwise(_cuts(model, num_stages))]
    for layers in stages:
        _check_kv_is_at_hand(model, layers, num_stages)
    return stages


def _cuts(model: ModelSpec, num_stages: int) -> list[int]:
    sizes = [sum(tensor.num_elements(0, 1) for tensor in layer.values()) for layer in model.tensors.layers]
    size_before = list(accumulate(sizes, initial=0))
    stage_size = (sum(sizes) + _HEAD_SHARE * model.tensors.outer[HEAD].num_elements(0, 1)) / num_stages
    cuts = [0]
    for stage in range(1, num_stages):
        possible = range(cuts[-1] + 1, len(sizes) - (num_stages - stage) + 1)  # every stage gets a layer
        distances = {cut: abs(size_before[cut] - stage * stage_size) for cut in possible}
        cuts.append(min(distances, key=distances.__getitem__))
    return [*cuts, len(sizes)]


def _check_kv_is_at_hand(model: ModelSpec, layers: range, num_stages: int) -> None:
    for index in layers:
        attention = model.layers[index].attention
        assert isinstance(attention, AttentionSpec)
        if attention.reads_kv_of is not None and attention.reads_kv_of not in layers:
            raise StartError(
                f"pipeline_parallel is {num_stages}, which would part layer {index} from layer "
                f"{attention.reads_kv_of}, whose KV it reads: use tensor_parallel"
            )
