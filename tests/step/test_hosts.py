"""Two processes on loopback, holding different numbers of tokens. Run as a script, this file is one of them."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import jax
import toy
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_close, sharded

import jaxloss


def host(address, index, output):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    own = {name: x[16 * index : 16 * (index + 1)] for name, x in toy.make_batch().items()}
    batch = jax.make_array_from_process_local_data(NamedSharding(mesh, P("data")), own)
    step = jaxloss.value_and_grad(toy.with_terms(toy.loss_fn), microbatches=2, has_aux=True)
    results = []
    for run in (sharded(step, mesh, (P(), P("data"))), jax.jit(step)):
        (loss, terms), grads = run(toy.make_params(), batch)
        results.append(jax.device_get((loss, grads, terms["balance"].expert_counts[0], terms["lm"].count)))
    Path(output).write_bytes(pickle.dumps((int(jaxloss.count_loss_token(own)), results)))


def test_two_hosts(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "JAX_PLATFORMS": "cpu"}
    outputs = [tmp_path / str(index) for index in range(2)]
    hosts = [subprocess.Popen([sys.executable, __file__, address, path.name, path], env=env) for path in outputs]
    try:
        assert [process.wait(timeout=240) for process in hosts] == [0, 0]
    finally:
        for process in hosts:
            process.kill()

    tokens, results = zip(*(pickle.loads(path.read_bytes()) for path in outputs), strict=True)
    assert tokens[0] != tokens[1]
    expected = (*toy.reference(toy.make_params(), toy.make_batch()), (toy.make_batch()["labels"] != -100).sum())
    assert_close(results, ([expected] * 2,) * 2)


if __name__ == "__main__":
    host(sys.argv[1], int(sys.argv[2]), sys.argv[3])
