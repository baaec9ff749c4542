"""An NNX step on a data × model mesh, whose scanned layers compute their own router losses.

It logs each term of the loss, the accuracy, and the experts' load in the layer that has the busiest one.
"""

import math

import jax
import jax.numpy as jnp
import optax
from data import IGNORED, Batch, batches, text_pairs
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from model import mix_experts
from options import check_cut, training_parser

import jaxloss

VOCAB, WIDTH, LAYERS, EXPERTS, TOP_K = 256, 64, 2, 4, 2
MICROBATCHES = 2
COEFFICIENTS = {"lm": 1.0, "balance": 1e-2, "router_z": 1e-3}


class Layer(nnx.Module):
    """A mixture of experts, which are split over "model"."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        per_expert = nnx.with_partitioning(nnx.initializers.lecun_normal(batch_axis=0), ("model", None, None))
        self.norm = nnx.RMSNorm(WIDTH, rngs=rngs)
        self.router = nnx.Linear(WIDTH, EXPERTS, use_bias=False, rngs=rngs)
        self.experts = nnx.Einsum("bli,eio->bleo", (EXPERTS, WIDTH, WIDTH), kernel_init=per_expert, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, tuple]:
        hidden = self.norm(x)
        router_logits = self.router(hidden)
        x += mix_experts(nnx.silu(self.experts(hidden)), router_logits, TOP_K)
        return x, jaxloss.router_losses(router_logits, top_k=TOP_K, mask=mask)


class Model(nnx.Module):
    """Predicts a byte from the four before it. The vocabulary is split over "model"."""

    def __init__(self, rngs: nnx.Rngs) -> None:
        per_class = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.context = nnx.Conv(WIDTH, WIDTH, kernel_size=4, padding="CAUSAL", rngs=rngs)
        stack = nnx.vmap(lambda key: Layer(nnx.Rngs(key)), transform_metadata={nnx.PARTITION_NAME: None})
        self.layers = stack(jax.random.split(rngs.params(), LAYERS))
        self.head = nnx.Linear(WIDTH, VOCAB, use_bias=False, kernel_init=per_class, rngs=rngs)

    def __call__(self, input_ids: jax.Array, mask: jax.Array) -> tuple[jax.Array, dict]:
        @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=(nnx.Carry, 0), transform_metadata={nnx.PARTITION_NAME: None})
        def run_layers(x: jax.Array, layer: Layer) -> tuple[jax.Array, tuple]:
            return layer(x, mask)

        x, (balance, z) = run_layers(self.context(self.embed(input_ids)), self.layers)
        # The scan returns a stack of terms, one for each layer.
        return self.head(x), {"balance": balance.over_layers(), "router_z": z.over_layers()}


def loss_fn(model: Model, batch: Batch) -> tuple[dict, dict]:
    logits, router_terms = model(batch["input_ids"], batch["mask"])
    targets = jaxloss.shift_labels(batch["labels"])
    metrics = {
        "lm": jaxloss.cross_entropy(logits, targets),
        **router_terms,
        "accuracy": jaxloss.masked_mean(jnp.argmax(logits, -1) == targets, targets != IGNORED),
    }
    return {name: coefficient * metrics[name] for name, coefficient in COEFFICIENTS.items()}, metrics


@nnx.jit
def train_step(model: Model, optimizer: nnx.Optimizer, batch: Batch) -> tuple[dict[str, jax.Array], jax.Array]:
    (loss, metrics), grads = jaxloss.value_and_grad(loss_fn, microbatches=MICROBATCHES, has_aux=True)(model, batch)
    optimizer.update(model, grads)
    # The metrics come back merged over the whole batch, as exact as the loss.
    counts = metrics["balance"].expert_counts
    busiest = counts[counts.max(-1).argmax()]
    return {"loss": loss, **jaxloss.compute(metrics)}, busiest / busiest.sum()


@nnx.jit
def create() -> tuple[Model, nnx.Optimizer]:
    model = Model(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)


def main() -> None:
    args = training_parser(__doc__, steps=20).parse_args()
    model_size = math.gcd(jax.device_count(), 2)
    data_size = jax.device_count() // model_size
    check_cut(args.batch_size, data_size, MICROBATCHES)
    jax.set_mesh(jax.make_mesh((data_size, model_size), ("data", "model"), (AxisType.Auto, AxisType.Auto)))

    model, optimizer = create()
    print(f"mesh {data_size} × {model_size}, head kernel sharded as {model.head.kernel[...].sharding.spec}")
    for step, batch in enumerate(batches(text_pairs(), args.batch_size, args.steps), 1):
        metrics, load = train_step(model, optimizer, jax.device_put(batch, P("data")))
        scalars = (f"{name} {value:.5f}" for name, value in metrics.items())
        print(
            f"step {step:3}", *scalars, "expert load " + " ".join(f"{share:.1%}" for share in load.tolist()), sep="  "
        )


if __name__ == "__main__":
    main()
