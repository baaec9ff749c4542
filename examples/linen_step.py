"""A Linen `TrainState` step under plain `jit`: the batch is sharded, and nothing else mentions devices."""

import jax
from data import ROW_LENGTH, Batch, batches, text_pairs
from flax.training.train_state import TrainState
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from model import CONFIG, Params, initial_state
from options import check_cut, training_parser

import jaxloss

MICROBATCHES = 2


@jax.jit
def train_step(state: TrainState, batch: Batch) -> tuple[TrainState, dict[str, jax.Array]]:
    def loss_fn(params: Params, batch: Batch) -> tuple[dict, dict]:
        logits, router_logits = state.apply_fn(params, batch["input_ids"])
        lm = jaxloss.cross_entropy(logits, jaxloss.shift_labels(batch["labels"]))
        balance = jaxloss.load_balancing_loss(router_logits, top_k=CONFIG.num_experts_per_tok, mask=batch["mask"])
        return (lm, 0.01 * balance), {"lm": lm, "balance": balance}

    step = jaxloss.value_and_grad(loss_fn, microbatches=MICROBATCHES, has_aux=True)
    (loss, terms), grads = step(state.params, batch)
    return state.apply_gradients(grads=grads), {"loss": loss, **jaxloss.compute(terms)}


def main() -> None:
    args = training_parser(__doc__, steps=20).parse_args()
    check_cut(args.batch_size, jax.device_count(), MICROBATCHES)
    jax.set_mesh(Mesh(jax.devices(), "data"))

    state = initial_state(ROW_LENGTH)
    for step, batch in enumerate(batches(text_pairs(), args.batch_size, args.steps), 1):
        state, metrics = train_step(state, jax.device_put(batch, P("data")))
        print(f"step {step:3}", *(f"{name} {value:.5f}" for name, value in metrics.items()), sep="  ")


if __name__ == "__main__":
    main()
