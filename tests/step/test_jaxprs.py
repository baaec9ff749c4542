"""The jaxpr walker, under today's calls and under those that JAX is moving to."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive
from support import upgraded

from jaxloss.core import jaxprs


def sources(function):
    """The names of the arguments that reach each result."""
    jaxpr = jax.make_jaxpr(function)(1.0, 2.0, 3.0).jaxpr
    bits = {"a": 1, "b": 2, "c": 4}
    facts = jaxprs.Analysis().run(jaxpr, list(bits.values()))
    return ["".join(name for name in bits if fact & bits[name]) for fact in facts]


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for body in jaxprs.bodies(eqn):
            yield from equations(body)


def with_gradient(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *args: (function(*args), None), lambda _, cotangents: cotangents)
    return wrapped


def pair(a, b):
    return jnp.sin(a), a * b


@pytest.mark.parametrize("upgrade", [False, True])
@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, with_gradient])
def test_calls_are_seen_through(wrap, upgrade):
    with upgraded(upgrade):
        assert sources(lambda a, b, c: wrap(pair)(a, b)) == ["a", "ab"]
        found = list(equations(jax.make_jaxpr(jax.vmap(wrap(pair)))(*jnp.ones((2, 3))).jaxpr))
    assert "sin" in [eqn.primitive.name for eqn in found]
    assert any(map(jaxprs.has_custom_gradient, found)) == (wrap is with_gradient)


def test_loops_and_branches():
    def rotate(carry):
        return *carry[1:], 0.0

    assert sources(lambda *x: lax.scan(lambda carry, _: (rotate(carry), None), x, length=3)[0]) == ["abc", "bc", "c"]
    assert sources(lambda *x: lax.while_loop(lambda carry: carry[2] > 0, rotate, x)) == ["abc", "bc", "c"]
    assert sources(lambda a, b, c: lax.cond(a > 0, lambda: (b, 1.0), lambda: (c, 0.0))) == ["abc", "a"]
    assert sources(lambda a, b, c: (jnp.linalg.solve(a[None, None], b[None]), c)) == ["ab", "c"]


def test_an_unknown_call_is_an_error():
    call = Primitive("new_call")
    call.def_abstract_eval(lambda x, body: x)
    with pytest.raises(TypeError, match="'new_call', which holds a jaxpr"):
        sources(lambda a, b, c: call.bind(a, body=jax.make_jaxpr(jnp.sin)(1.0)))
