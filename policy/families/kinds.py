"""Describes the kinds of layer that families are built from, and the rows of parameters that each part has.

A layer has a mixer, through which tokens see each other, and a feed-forward, which treats each token alone. These
records hold only sizes and options, so the planner reads them without JAX. `policy/decoder_layer.py` computes them.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from policy.families.config_file import ConfigFile
from policy.families.rope import Rope

type Activation = Literal["silu", "gelu_tanh"]

DELTA_CHUNK = 64
"""DeltaNet takes this many tokens at once. Its backward pass keeps two states for each chunk, and computes the rest."""
MOST_EXPERTS = 1 << 15
"""An expert's number travels with each token, in at most 16 bits."""


@dataclass(frozen=True)
class Row:
    """Declares one tensor of a layer, or one that lies outside the layers."""

    key: str
    """The name by which the decoder asks for it."""
    name: str
    """The Hugging Face name. For a layer's tensor, it is what follows `model.layers.<number>.`."""
    axes: str
    """The logical axes, separated by spaces. `MESH_AXIS` says how each is sharded."""
    shape: tuple[int, ...]
    takes_lora: bool = True
    """Whether LoRA adapts it, if it is a matrix in a layer."""
    frozen: bool = False
    """Whether training leaves it as it is."""
    used_share: float = 1
    """The share of its elements that one token is multiplied with. It is below 1 for experts."""
    per_expert: tuple[str, ...] = ()
    """Files may instead hold each expert's matrix in these equal parts, joined along its first axis. The names are
    like `name`, with {expert} for the expert's number."""


class Mixer(Protocol):
    def rows(self, hidden: int) -> list[Row]: ...

    def mixing_flops(self, length: int) -> int:
        """Returns the FLOPs for a sequence of this length, apart from the products with the weights."""


class FeedForward(Protocol):
    @property
    def routes(self) -> bool:
        """Whether it chooses experts for each token."""

    def rows(self, hidden: int) -> list[Row]: ...


@dataclass(frozen=True)
class PositionScale:
    """Multiplies a query by 1 + strength · log(1 + floor(position / period)), which sharpens late attention."""

    strength: float
    period: int


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope
    window: int | None = None
    """If set, a token sees only this many tokens, itself included."""
    scale: float | None = None
    """Multiplies the scores, in place of the usual 1 / sqrt(head size)."""
    position_scale: PositionScale | None = None
    key_as_value: bool = False
    """Whether the key's projection, before its norm and RoPE, is also the value's."""
    value_norm: bool = False
    """Whether each head's value passes through an RMS norm that has no weight."""
    kv_sharing: Literal["lends", "borrows"] | None = None
    """A layer that borrows has no keys and values of its own. It uses those that a layer with its window has lent."""
    qkv_bias: bool = False
    qk_norm: bool = False
    """Whether each head's query and key pass through an RMS norm before RoPE."""
    output_gate: bool = False
    """Whether a sigmoid gate scales each head's output. Its rows follow the head's query in the query's projection."""

    def rows(self, hidden: int) -> list[Row]:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        gates = queries if self.output_gate else 0
        rows = [
            Row("q", "self_attn.q_proj.weight", "heads hidden", (queries + gates, hidden)),
            Row("k", "self_attn.k_proj.weight", "kv_heads hidden", (keys, hidden)),
            Row("v", "self_attn.v_proj.weight", "kv_heads hidden", (keys, hidden)),
        ]
        if self.qkv_bias:
            rows += [
                Row("q_bias", "self_attn.q_proj.bias", "heads", (queries,)),
                Row("k_bias", "self_attn.k_proj.bias", "kv_heads", (keys,)),
                Row("v_bias", "self_attn.v_proj.bias", "kv_heads", (keys,)),
            ]
        if self.qk_norm:
            rows += [
                Row("q_norm", "self_attn.q_norm.weight", "head_scale", (self.head_size,)),
                Row("k_norm", "self_attn.k_norm.weight", "head_scale", (self.head_size,)),
            ]
        if self.key_as_value:
            rows = [row for row in rows if row.key != "v"]
        if self.kv_sharing == "borrows":
            rows = [row for row in rows if row.key not in ("k", "v", "k_norm")]
        return [*rows, Row("o", "self_attn.o_proj.weight", "hidden heads", (hidden, queries))]

    def mixing_flops(self, length: int) -> int:
        seen = min(length, self.window or length)
        pairs = seen * (seen + 1) // 2 + (length - seen) * seen
        # For each pair of a query and a token that it sees, there is one product with the key and one with the value.
        return 4 * pairs * self.heads * self.head_size


@dataclass(frozen=True)
class DeltaNet:
    """Gated DeltaNet, a recurrent mixer. What it keeps of a sequence does not grow with the sequence's length."""

    key_heads: int
    """The number of queries and of keys for a token. Each serves an equal number of the heads."""
    heads: int
    key_size: int
    value_size: int
    convolution_width: int

    @property
    def channels(self) -> int:
        """The size of a token's queries, keys and values together."""
        return 2 * self.key_heads * self.key_size + self.heads * self.value_size

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.key_size, self.value_size

    @property
    def recent_shape(self) -> tuple[int, int]:
        """The shape of the earlier tokens' inputs that the convolution needs."""
        return self.convolution_width - 1, self.channels

    def rows(self, hidden: int) -> list[Row]:
        values, taps = self.heads * self.value_size, (self.channels, 1, self.convolution_width)
        return [
            Row("delta_qkv", "linear_attn.in_proj_qkv.weight", "delta_heads hidden", (self.channels, hidden)),
            Row("delta_gate", "linear_attn.in_proj_z.weight", "delta_heads hidden", (values, hidden)),
            Row("delta_strength", "linear_attn.in_proj_b.weight", "delta_heads hidden", (self.heads, hidden)),
            Row("delta_time", "linear_attn.in_proj_a.weight", "delta_heads hidden", (self.heads, hidden)),
            Row("delta_time_bias", "linear_attn.dt_bias", "delta_heads", (self.heads,)),
            Row("delta_log_rate", "linear_attn.A_log", "delta_heads", (self.heads,)),
            Row("delta_taps", "linear_attn.conv1d.weight", "delta_heads single taps", taps),
            Row("delta_norm", "linear_attn.norm.weight", "head_scale", (self.value_size,)),
            Row("delta_out", "linear_attn.out_proj.weight", "hidden delta_heads", (hidden, values)),
        ]

    def mixing_flops(self, length: int) -> int:
        # Each token reads the state with its key, writes to it, and reads it with its query.
        return 6 * length * self.heads * self.key_size * self.value_size


@dataclass(frozen=True)
class Mlp:
    width: int
    activation: Activation = "silu"

    @property
    def routes(self) -> bool:
        return False

    def rows(self, hidden: int) -> list[Row]:
        return [
            Row("gate", "mlp.gate_proj.weight", "mlp hidden", (self.width, hidden)),
            Row("up", "mlp.up_proj.weight", "mlp hidden", (self.width, hidden)),
            Row("down", "mlp.down_proj.weight", "hidden mlp", (hidden, self.width)),
        ]


@dataclass(frozen=True)
class Experts:
    """A mixture of experts. Each is an MLP, and a router chooses a few of them for each token."""

    count: int
    chosen: int
    width: int
    normalised: bool = True
    """Whether the chosen experts' probabilities are scaled to add up to 1."""
    shared_width: int = 0
    """The width of an expert that every token passes through, behind a sigmoid gate. It is 0 if there is none."""
    activation: Activation = "silu"

    @property
    def routes(self) -> bool:
        return True

    @property
    def active_width(self) -> int:
        """The width of the plain MLP that would cost as much."""
        return self.chosen * self.width + self.shared_width

    def rows(self, hidden: int) -> list[Row]:
        rows = self.routed_rows(hidden, router="mlp.gate", experts="mlp.experts")
        if width := self.shared_width:
            rows += [
                Row("shared_gate", "mlp.shared_expert.gate_proj.weight", "mlp hidden", (width, hidden)),
                Row("shared_up", "mlp.shared_expert.up_proj.weight", "mlp hidden", (width, hidden)),
                Row("shared_down", "mlp.shared_expert.down_proj.weight", "hidden mlp", (hidden, width)),
                Row("shared_share", "mlp.shared_expert_gate.weight", "logits hidden", (1, hidden), takes_lora=False),
            ]
        return rows

    def routed_rows(self, hidden: int, router: str, experts: str) -> list[Row]:
        """Returns the rows of the router and of the experts that it chooses from, in the modules with these names."""
        one = experts + ".{expert}"
        return [
            # To PEFT a router is no linear layer, so it could not load an adapter for one.
            Row("router", f"{router}.weight", "logits hidden", (self.count, hidden), takes_lora=False),
            Row(
                "experts_gate_up",
                f"{experts}.gate_up_proj",
                "experts expert_mlp hidden",
                (self.count, 2 * self.width, hidden),
                used_share=self.chosen / self.count,
                per_expert=(f"{one}.gate_proj.weight", f"{one}.up_proj.weight"),
            ),
            Row(
                "experts_down",
                f"{experts}.down_proj",
                "experts hidden expert_mlp",
                (self.count, hidden, self.width),
                used_share=self.chosen / self.count,
                per_expert=(f"{one}.down_proj.weight",),
            ),
        ]


@dataclass(frozen=True)
class ExpertsBesideMlp(Experts):
    """Gemma 4's mixture. Its shared expert is a plain MLP, and it adds the two outputs after a norm on each."""

    def rows(self, hidden: int) -> list[Row]:
        routed = self.routed_rows(hidden, router="router.proj", experts="experts")
        return [
            *Mlp(self.shared_width).rows(hidden),
            norm_row("shared_output_norm", "post_feedforward_layernorm_1", hidden),
            Row("router_norm", "router.scale", "scale", (hidden,)),
            Row("expert_scales", "router.per_expert_scale", "logits", (self.count,)),
            norm_row("experts_norm", "pre_feedforward_layernorm_2", hidden),
            # transformers reads these experts only stacked.
            *(replace(row, per_expert=()) for row in routed),
            norm_row("experts_output_norm", "post_feedforward_layernorm_2", hidden),
        ]


def read_experts(config: ConfigFile, chosen_key: str = "num_experts_per_tok", **options: Any) -> Experts:
    """Reads the number and the size of the experts. `options` are the other fields of `Experts`."""
    # transformers reads both names, and which one it writes depends on its release.
    count = config.size("num_local_experts" if config.get("num_local_experts") else "num_experts", most=MOST_EXPERTS)
    return Experts(count, config.size(chosen_key, most=count), config.size("moe_intermediate_size"), **options)


@dataclass(frozen=True)
class LayerKind:
    mixer: Mixer
    feed_forward: FeedForward
    output_norms: bool = False
    """Whether the outputs of the mixer and the feed-forward pass through norms too, as their inputs do."""
    input_size: int = 0
    """The size of the layer's own input for each token, which it reads after the feed-forward. 0 means none."""
    output_scale: bool = False
    """Whether the layer's result is multiplied by a stored number."""


def norm_row(key: str, module: str, size: int) -> Row:
    return Row(key, f"{module}.weight", "scale", (size,))
