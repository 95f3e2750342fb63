"""Defines the learner's compiled programs, and the shapes that they take.

They need a mesh and no arrays, so that `paceline plan --compile` can compile the same ones for absent chips.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from learner.config import OptimizerConfig
from learner.gradient import Program, accumulate, measure
from learner.lora import merged, new_adapters
from learner.optimizer import State, apply_gradient
from learner.packing import empty_row
from policy.base.config import Dtype, Lora
from policy.decoder import Weights
from policy.families.architecture import Architecture
from policy.parameters import Parameter, parameters, trained
from policy.sharding import is_on_cpu, sharding, stacked_shardings, tensor_shardings
from policy.snapshot import CPU_CHECKSUM_OPTIONS, checksum


class Programs:
    def __init__(
        self, arch: Architecture, mesh: Mesh, dtype: Dtype, optimizer: OptimizerConfig, lora: Lora | None
    ) -> None:
        self._arch = arch
        self._mesh = mesh
        self._dtype = dtype
        self._lora = lora
        table = trained(arch, lora)
        self._weights = self._like(table, "float32")
        self._reference = self._like(parameters(arch), dtype)
        self._kept = self._like(table, dtype)

        stacked, replicated = stacked_shardings(table, mesh), sharding(mesh)
        self.zeros = jax.jit(lambda: {p.key: jnp.zeros(p.stacked_shape) for p in table}, out_shardings=stacked)
        self.new_adapters = jax.jit(new_adapters, static_argnums=(0, 1, 2), out_shardings=stacked)
        self.apply = jax.jit(
            partial(apply_gradient, table, optimizer),
            donate_argnums=0,
            out_shardings=({"weights": stacked, "mu": stacked, "nu": stacked, "count": replicated}, replicated),
        )
        self.keep = jax.jit(self._cast_a_copy, out_shardings=stacked)
        self.unstack = jax.jit(
            self._cast_and_unstack,
            out_shardings=(tensor_shardings(arch, mesh), replicated),
            compiler_options=CPU_CHECKSUM_OPTIONS if is_on_cpu(mesh) else None,
        )

    def lower_gradient(self, program: Program) -> jax.stages.Lowered:
        return accumulate.lower(program, self._weights, *self._inputs(program), 1)

    def lower_measure(self, program: Program) -> jax.stages.Lowered:
        return measure.lower(program, *self._inputs(program))

    def lower_recheck(self, program: Program) -> jax.stages.Lowered:
        """Lowers `measure` for the weights of an earlier version, as `keep` has copied them."""
        _, reference, batch = self._inputs(program)
        return measure.lower(program, self._kept, reference, batch)

    def lower_keep(self) -> jax.stages.Lowered:
        return self.keep.lower(self._weights)

    def lower_update(self) -> jax.stages.Lowered:
        return self.apply.lower(self.state_like(), self._weights, 1.0)

    def lower_snapshot(self) -> jax.stages.Lowered:
        return self.unstack.lower(self._weights, self._reference if self._lora else None)

    def state_like(self) -> State:
        """Returns the shapes, dtypes and shardings of the learner's state, without any arrays."""
        count: Any = jax.ShapeDtypeStruct((), jnp.int32, sharding=sharding(self._mesh))
        return State(weights=self._weights, mu=self._weights, nu=self._weights, count=count)

    def _inputs(self, program: Program) -> tuple[Any, Any, Any]:
        """Returns the shapes of the weights, of the reference if the program has one, and of a micro-batch."""
        rows = program.rows
        by_row = sharding(program.mesh, ["rows"], [rows])
        row = empty_row(program.shape, program.unrouted)
        batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype, sharding=by_row), row)
        reference = self._reference if program.objective.kl_weight or self._lora else None
        return self._weights, reference, batch

    def _like(self, table: list[Parameter], dtype: Dtype) -> Any:
        where = stacked_shardings(table, self._mesh)
        return {p.key: jax.ShapeDtypeStruct(p.stacked_shape, dtype, sharding=where[p.key]) for p in table}

    def _cast_a_copy(self, weights: Weights) -> Weights:
        """Returns a copy in `model.dtype`. It outlives the update, which donates the master weights."""
        return {key: jnp.copy(value.astype(self._dtype)) for key, value in weights.items()}

    def _cast_and_unstack(self, weights: Weights, base: Weights | None) -> tuple[Weights, Weights]:
        """Returns a snapshot's tensors, and each parameter's checksums."""
        if base and self._lora:
            weights = merged(base, weights, self._lora)
        tensors: Weights = {}
        sums: Weights = {}
        for p in parameters(self._arch):
            cast = weights[p.key].astype(self._dtype)
            if base:
                # XLA might otherwise compute the merge a second time for the checksum, and round it differently.
                cast = jax.lax.optimization_barrier(cast)
            sums[p.key] = checksum(cast, keep_first_axis=bool(p.layers))
            tensors |= dict(zip(p.names, cast if p.layers else [jnp.copy(cast)], strict=True))
        return tensors, sums
