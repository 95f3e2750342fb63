"""Loads the weights that a run starts from, which for a branch lie in another run's checkpoints."""

import jax
from jax.sharding import Mesh

from learner.checkpoint import restore
from learner.lora import merged
from learner.saves import DamagedCheckpoint
from policy.base.config import Dtype
from policy.base.errors import PacelineError
from policy.base.storage import open_path
from policy.decoder import Weights
from policy.files.huggingface import load_weights
from policy.files.source import ModelSource, SavedWeights
from policy.parameters import Parameter, adapters, parameters
from policy.sharding import stacked_shardings


def starting_weights(model: ModelSource, mesh: Mesh, dtype: Dtype) -> Weights:
    """Returns version 0 on the mesh. A checkpoint is read one parameter at a time, so little is held in float32."""
    arch = model.architecture
    weights = {} if model.is_wholly_saved else load_weights(model, mesh, dtype)
    for saved in model.saved:
        if not saved.lora:
            for p in parameters(arch):
                weights[p.key] = _read(saved, [p], mesh)[p.key].astype(dtype).block_until_ready()
            continue
        low_rank = _read(saved, adapters(arch, saved.lora), mesh)
        for key, base in weights.items():
            if f"{key}_a" in low_rank:
                weights[key] = _merge(key, base, low_rank, saved)
    return weights


def _merge(key: str, base: jax.Array, low_rank: Weights, saved: SavedWeights) -> jax.Array:
    def merge(base: jax.Array, low_rank: Weights) -> jax.Array:
        assert saved.lora
        return merged({key: base}, low_rank, saved.lora)[key].astype(base.dtype)

    return jax.jit(merge, out_shardings=base.sharding)(base, low_rank).block_until_ready()


def _read(saved: SavedWeights, table: list[Parameter], mesh: Mesh) -> Weights:
    where = stacked_shardings(table, mesh)
    like = {p.key: jax.ShapeDtypeStruct(p.stacked_shape, "float32", sharding=where[p.key]) for p in table}
    try:
        return restore(open_path(saved.folder), {"weights": like}, is_part=True)["weights"]
    except DamagedCheckpoint as damage:
        # The driver would take that error for one in this run's own checkpoints, and go back to an earlier step.
        raise PacelineError(
            f"model.weights cannot be loaded. {damage.finding} Name another checkpoint. If only the run's own copy is "
            "damaged, remove its start/ folder, and the weights are copied again."
        ) from None
