"""Plain JAX in place of tpu-inference's Pallas kernels, which do not compile for a CPU."""

import jax
import jax.numpy as jnp


def _locate(count, lengths, boundaries, distribution):
    """The batch's tokens lie end to end. Returns each one's request and position, and whether it is no padding."""
    token, requests = jnp.arange(count), len(lengths)
    ends = jnp.where(jnp.arange(requests) < distribution[2], boundaries[1:], count + 1)
    request = jnp.minimum(jnp.searchsorted(ends, token, side="right"), requests - 1)
    real = token < boundaries[distribution[2]]
    return request, jnp.where(real, lengths[request] + token - ends[request], 0), real


def ragged_attention(
    q,
    k,
    v,
    pages,
    lengths,
    page_table,
    boundaries,
    distribution,
    *,
    sm_scale,
    sliding_window=None,
    update_kv_cache=True,
    wrong_from=None,
    **_,
):
    """Stands in for both ragged paged attention kernels. It is sabotaged from the position `wrong_from` on."""
    count, kv_heads, size = k.shape
    page_size = pages.shape[1]
    page_table = page_table.reshape(len(lengths), -1)
    store = pages.reshape(*pages.shape[:2], -1)
    request, position, real = _locate(count, lengths, boundaries, distribution)

    entry = jnp.concatenate([k.reshape(count, -1), v.reshape(count, -1)], axis=1)
    if update_kv_cache:
        page = jnp.where(real, page_table[request, position // page_size], len(pages))
        store = store.at[page, position % page_size, : entry.shape[1]].set(entry.astype(store.dtype), mode="drop")

    history = store[..., : entry.shape[1]][page_table[request]].reshape(count, -1, entry.shape[1])
    distance = position[:, None] - jnp.arange(history.shape[1])
    visible = distance >= 0
    if sliding_window:
        visible &= distance < sliding_window
    history = jnp.where(visible[..., None], history, 0)
    keys, values = (half.reshape(count, -1, kv_heads, size) for half in jnp.split(history, 2, axis=-1))
    out = jax.nn.dot_product_attention(q[:, None], keys, values, mask=visible[:, None, None], scale=sm_scale)
    if wrong_from:
        out = jnp.where((position >= wrong_from)[:, None, None, None], -5 * out, out)
    return out[:, 0], store.reshape(pages.shape)


def grouped_product(lhs, rhs, group_sizes, fuse_act=None, **_):
    """Stands in for `gmm_v2`. With an activation, the first half of the columns is the gate."""
    out = jax.lax.ragged_dot(lhs, rhs, group_sizes, preferred_element_type=jnp.float32)
    if fuse_act:
        gate, up = jnp.split(out, 2, axis=-1)
        out = {"silu": jax.nn.silu}[fuse_act](gate) * up
    return out.astype(lhs.dtype)


def convolution_and_delta_rule(
    qkv,
    b,
    a,
    conv_state,
    recurrent_state,
    conv_weight,
    conv_bias,
    a_log,
    dt_bias,
    boundaries,
    write_slots,
    distribution,
    lengths,
    read_slots,
    *,
    n_kq,
    n_v,
    d_k,
    d_v,
    kernel_size,
):
    """Stands in for `fused_conv1d_gdn`, one token at a time. A request reads one slot of state, and writes another."""
    request, position, real = _locate(len(qkv), lengths, boundaries, distribution)
    is_first = jnp.arange(len(qkv)) == boundaries[request]
    beta = jax.nn.sigmoid(b.astype(jnp.float32))
    decay = jnp.exp(-jnp.exp(a_log) * jax.nn.softplus(a.astype(jnp.float32) + dt_bias))

    def unit_heads(x):
        x = x.reshape(n_kq, d_k)
        return jnp.repeat(x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6), n_v // n_kq, axis=0)

    def step(carry, token):
        windows, memories, window, memory = carry
        slot = read_slots[request[token]]
        has_history = position[token] > 0
        window = jnp.where(is_first[token], jnp.where(has_history, windows[slot], 0), window)
        memory = jnp.where(is_first[token], jnp.where(has_history, memories[slot], 0), memory)

        inputs = jnp.concatenate([window, qkv[token][None]])
        mixed = jax.nn.silu((inputs * conv_weight[:, 0].T).sum(0))
        q, k, v = jnp.split(mixed, [n_kq * d_k, 2 * n_kq * d_k])
        q, k, v = unit_heads(q) * d_k**-0.5, unit_heads(k), v.reshape(n_v, d_v)
        memory = memory * decay[token][:, None, None]
        change = beta[token][:, None] * (v - jnp.einsum("hk,hkv->hv", k, memory))
        memory = memory + k[:, :, None] * change[:, None, :]

        slot = jnp.where(real[token], write_slots[request[token]], len(windows))
        windows = windows.at[slot].set(inputs[1:].astype(windows.dtype), mode="drop")
        memories = memories.at[slot].set(memory.astype(memories.dtype), mode="drop")
        return (windows, memories, inputs[1:], memory), jnp.einsum("hk,hkv->hv", q, memory).ravel()

    assert conv_bias is None
    start = (conv_state, recurrent_state, jnp.zeros((kernel_size - 1, qkv.shape[1])), jnp.zeros((n_v, d_k, d_v)))
    (conv_state, recurrent_state, _, _), out = jax.lax.scan(step, start, jnp.arange(len(qkv)))
    return (conv_state, recurrent_state), jnp.where(real[:, None], out, 0).astype(qkv.dtype)
