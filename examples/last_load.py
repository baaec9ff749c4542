"""Train one model with each kind of balance loss, among them one that takes the experts' load from the last step."""

import jax
import jax.numpy as jnp
import numpy as np
from data import ROW_LENGTH, Batch, batches, text_pairs
from flax.training.train_state import TrainState
from model import CONFIG, Params, forward, initial_state
from options import check_cut, training_parser
from tabulate import tabulate
from tqdm import tqdm

import jaxloss

MICROBATCHES = 8
TOP_K = CONFIG.num_experts_per_tok
METHODS = {
    "the exact batch scope": lambda load: {},
    "the last step's load": lambda load: {"load": load},
    "the micro-batch scope": lambda load: {"scope": "microbatch"},
    "no balance loss": lambda load: {"load": jnp.zeros_like(load)},  # an even load gives no gradient
}


def train(method: str, coefficient: float, data: list[Batch]) -> np.ndarray:
    """For each step: the cross-entropy, the exact balance loss, and the busiest expert's load over the mean load."""

    def loss_fn(params: Params, batch: Batch, load: jax.Array) -> tuple[tuple, tuple]:
        logits, router_logits = forward(params, batch["input_ids"])
        lm = jaxloss.cross_entropy(logits, jaxloss.shift_labels(batch["labels"]))
        balance = jaxloss.load_balancing_loss(router_logits, top_k=TOP_K, mask=batch["mask"], **METHODS[method](load))
        # Every method is judged by the exact loss. As a metric, that needs no extra forward pass.
        exact = jaxloss.load_balancing_loss(router_logits, top_k=TOP_K, mask=batch["mask"])
        return (lm, coefficient * balance), (lm, exact)

    @jax.jit
    def train_step(state: TrainState, load: jax.Array, batch: Batch) -> tuple[TrainState, jax.Array, jax.Array]:
        step = jaxloss.value_and_grad(loss_fn, microbatches=MICROBATCHES, has_aux=True)
        (_, (lm, exact)), grads = step(state.params, batch, load)
        load = exact.expert_counts
        metrics = jnp.stack([lm.compute(), exact.compute(), load.max() / load.mean()])
        return state.apply_gradients(grads=grads), load, metrics

    state, load = initial_state(ROW_LENGTH), jnp.zeros((CONFIG.num_layers, CONFIG.num_experts), jnp.int32)
    history = []
    for batch in tqdm(data, desc=f"{method:21}", unit="step"):
        state, load, metrics = train_step(state, load, batch)
        history.append(np.asarray(metrics))
    return np.array(history)


def main() -> None:
    parser = training_parser(__doc__, steps=300)
    parser.add_argument("--coefficient", type=float, default=0.01, help="of the balance loss (default: %(default)s)")
    args = parser.parse_args()
    check_cut(args.batch_size, 1, MICROBATCHES)
    data = list(batches(text_pairs(), args.batch_size, args.steps))

    last = max(args.steps // 3, 1)
    rows = [[method, *train(method, args.coefficient, data)[-last:].mean(0)] for method in METHODS]
    print(tabulate(rows, ["trained with", "cross-entropy", "balance loss", "busiest ÷ mean"], floatfmt=".4f"))
    print(f"\nMeans over the last {last} of {args.steps} steps. The balance loss is the exact one of each batch.")


if __name__ == "__main__":
    main()
