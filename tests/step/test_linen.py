import jax
import numpy as np
import optax
import toy
from flax import linen as nn
from flax.training.train_state import TrainState
from jax.sharding import PartitionSpec as P
from support import assert_close, in_float64, make_mesh, place

import jaxloss


class Model(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(toy.VOCAB, toy.WIDTH)(tokens)
        for _ in range(2):
            router_logits = nn.Dense(toy.EXPERTS)(x)
            self.sow("router", "logits", router_logits)
            x += nn.Dense(toy.WIDTH)(nn.softmax(router_logits))
        return nn.Dense(toy.VOCAB)(x)


def apply(params, batch):
    logits, sown = Model().apply({"params": params}, batch["tokens"], mutable="router")
    return logits, sown["router"]["logits"]


def textbook(params, batch):
    logits, layers = apply(params, batch)
    balance = sum(toy.textbook_balance(layer, batch["mask"])[0] for layer in layers) / len(layers)
    return toy.token_losses(logits, batch["labels"]).sum() / (batch["labels"] != -100).sum() + toy.BALANCE * balance


def test_train_state_with_sown_router_logits():
    batch = toy.make_batch()
    params = jax.device_get(jax.jit(Model().init)(jax.random.key(0), batch["tokens"])["params"])
    step = jaxloss.value_and_grad(lambda params, batch: toy.terms_of(*apply(params, batch), batch), microbatches=4)

    @jax.jit
    def train(state, batch):
        loss, grads = step(state.params, batch)
        return loss, grads, state.apply_gradients(grads=grads).params

    state = TrainState.create(apply_fn=Model().apply, params=params, tx=optax.sgd(1.0))
    loss, grads = in_float64(jax.value_and_grad(textbook), params, batch)
    result = train(state, place(batch, make_mesh(data=8), P("data")))
    assert_close(result, (loss, grads, jax.tree.map(np.subtract, params, grads)))
