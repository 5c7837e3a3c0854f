"""Trains a small network under `jax.jit` on prefetched batches, and again on those of `jax.device_put`.

It uses the GPU where there is one. If your JAX is only for the CPU, set BUFFERRY_BACKEND=host.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import bufferry
import jax
import jax.numpy as jnp
import numpy as np

STEPS, ROWS, FEATURES, HIDDEN = 100, 256, 32, 64
Arrays = dict[str, Any]


def batches() -> Iterator[Arrays]:
    random = np.random.default_rng(0)
    for _ in range(STEPS):
        x = random.standard_normal((ROWS, FEATURES), np.float32)
        yield {"x": x, "y": np.sin(x[:, 0]) + x[:, 1]}


def loss(weights: Arrays, batch: Arrays) -> Any:
    return jnp.mean((jnp.tanh(batch["x"] @ weights["hidden"]) @ weights["out"] - batch["y"]) ** 2)


@jax.jit
def step(weights: Arrays, batch: Arrays) -> tuple[Arrays, Any]:
    value, slopes = jax.value_and_grad(loss)(weights, batch)
    return {name: weights[name] - 0.05 * slopes[name] for name in weights}, value


def train(source: Iterable[Arrays]) -> list[float]:
    weights = {"hidden": 0.1 * jax.random.normal(jax.random.key(0), (FEATURES, HIDDEN)), "out": jnp.zeros(HIDDEN)}
    losses = []
    for batch in source:
        weights, value = step(weights, batch)
        losses.append(value)
    return [float(value) for value in losses]


def main() -> None:
    manager = bufferry.default_manager()
    device = jax.devices("cuda" if manager.platform == "cuda" else "cpu")[manager.ordinal]

    ours = train(bufferry.prefetch(batches(), like="jax"))
    moved = bufferry.stats()["to_device"]["bytes"]
    assert moved == sum(array.nbytes for batch in batches() for array in batch.values()), f"{moved} bytes moved"
    assert ours == train(jax.device_put(batch, device) for batch in batches()), "the losses differ"
    assert ours[-1] < ours[0] / 4, "the network did not learn"

    # Had JAX made copies of the batches, their memory would be back in the pool.
    other = bufferry.Manager(manager.platform, manager.ordinal)
    kept = jax.block_until_ready(list(bufferry.prefetch(batches(), like="jax", manager=other)))
    assert bufferry.stats(other)["memory"]["in_use"] >= moved, f"JAX has its own copy of the {len(kept)} batches"

    print(f"verified {STEPS} steps on {device}: loss {ours[0]:.3f} to {ours[-1]:.3f}, as with jax.device_put")


if __name__ == "__main__":
    main()
