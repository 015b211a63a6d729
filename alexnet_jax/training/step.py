"""The training step: a pure function, and one jit over the mesh.

batch → crop → augment → transform → model → loss → optimizer
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P, lax

from alexnet_jax.augment.pipeline import augment
from alexnet_jax.config import Augment, Preprocessing
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import CLASSIFIER, Custom
from alexnet_jax.model.module import normalise, weight_shapes
from alexnet_jax.model.sublayers import Training
from alexnet_jax.model.trained import Tree, Weights
from alexnet_jax.ops.backend import compiler_options
from alexnet_jax.parallel.layouts import Rounds
from alexnet_jax.parallel.sharded import Sharded, subtree
from alexnet_jax.training.losses import Batch, cross_entropy, top1_error
from alexnet_jax.training.optimizers import OptimizerFactory

type Cut = Callable[[Any, jax.Array], Batch]  # from what the host sends, and the step's number
TRANSFORM_KEY = 2**29  # folded into the step's key to give the transform's. Layers fold in their small indices
RATES = 4096  # learning rates that the device holds at a time


class State(NamedTuple):
    step: jax.Array  # how many have been taken
    weights: Weights
    average: Weights | None
    optimizer: dict[str, optax.OptState]  # of "all" layers; or of "trunk" and "head", if they are updated apart


class Controls(NamedTuple):
    """What the host sets. It stays on the devices until it changes."""

    seed: Any
    rates: Any  # (RATES,): step n takes the learning rate at n % RATES
    requests: Any  # (devices,): what each device's process asks of all, such as to stop


class Tally(NamedTuple):
    """The metrics since the host last read them."""

    loss: Any  # summed over steps
    error: Any  # likewise: top-1, on the batch as augmented and under dropout
    alive: dict[str, Any]  # for each layer's units, whether any gradient reached them
    request: Any  # the most urgent
    diverged: Any  # the first step whose loss was past the limit, or 0
    diverged_loss: Any


class Outcome(NamedTuple):
    loss: jax.Array
    error: jax.Array


@dataclass(frozen=True, eq=False)
class Step:
    """Everything about a step that is fixed when it is compiled."""

    sharded: Sharded
    preprocessing: Preprocessing
    make_optimizer: OptimizerFactory
    loss: Callable[[jax.Array, Batch], jax.Array] = cross_entropy
    transform: Callable[[Batch, jax.Array], Batch] | None = None
    precision: str = "float32"
    augmentation: Augment = Augment()
    pca: np.ndarray | None = None
    average: float = 0.0
    accumulate: int = 1
    frozen: frozenset[str] = frozenset()
    cached: bool = False  # the batch's "image" holds the trunk's features
    round_rate: float | None = None  # update the head after each round, at this multiple of the rate
    loss_limit: float = math.inf
    deterministic: bool = False

    def __call__(self, state: State, tally: Tally, batch: Batch, controls: Controls) -> tuple[State, Tally]:
        key, rate = jax.random.fold_in(jax.random.key(controls.seed), state.step), controls.rates[state.step % RATES]
        training = Training(key, jnp.arange(len(batch["label"])), self.frozen)
        if self.round_rate is None:
            outcome, stats, grads = self.accumulated(state.weights, batch, training)
            state = self.update(state, "all", grads, rate, outcome.loss)
        else:
            state, outcome, stats, grads = self.by_rounds(state, self.prepare(batch, training), training, rate)
            state = self.update(state, "trunk", grads, rate, outcome.loss)
        weights, average = state.weights._replace(stats=stats), state.average
        if average:
            decay = jnp.minimum(
                self.average, (1 + state.step) / (10 + state.step)
            )  # so that the first weights fade quickly
            average = optax.incremental_update(weights, average, 1 - decay)  # type: ignore[assignment]
        state = State(state.step + 1, weights, average, state.optimizer)
        return state, self.tallied(tally, state.step, outcome, grads, controls)

    def prepare(self, batch: Batch, training: Training) -> Batch:
        """From uint8 crops to the network's input. An example's augmentation follows from its place in the batch."""
        assert training.key is not None
        augment_key = jax.random.split(training.key)[1]

        @jax.shard_map(mesh=self.sharded.mesh, in_specs=(*[self.sharded.batch] * 2, P()), out_specs=self.sharded.batch)
        def augmented(images: jax.Array, example_ids: jax.Array, key: jax.Array) -> jax.Array:
            keys = jax.vmap(partial(jax.random.fold_in, key))(example_ids)
            images = augment(images, keys, self.augmentation, np.zeros((3, 3)) if self.pca is None else self.pca)
            return normalise(images, self.preprocessing)

        if not self.cached:
            batch = batch | {"image": augmented(batch["image"], training.example_ids, augment_key)}
        if self.transform:
            batch = _checked(self.transform(dict(batch), jax.random.fold_in(training.key, TRANSFORM_KEY)), batch)
        return batch | {"image": batch["image"].astype(self.precision)}

    def outcome_of(self, logits: jax.Array, batch: Batch) -> Outcome:
        if jnp.shape(losses := self.loss(logits, batch)) not in ((), logits.shape[:1]):
            raise UserError(f"The loss must give a number for each example, {logits.shape[:1]}, not {losses.shape}.")
        return Outcome(jnp.mean(losses, dtype=logits.dtype), top1_error(logits, batch["label"]))

    def gradients(self, weights: Weights, batch: Batch, training: Training) -> tuple[Outcome, Tree, Tree]:
        """For a prepared batch: the outcome, the new statistics, and the gradients of what is not frozen."""

        def objective(trainable: Tree) -> tuple[jax.Array, tuple[Outcome, Tree]]:
            now = weights._replace(params=weights.params | trainable)
            logits, stats = self.sharded.apply(now, batch["image"], training, after=self.start)
            outcome = self.outcome_of(logits, batch)
            return outcome.loss, (outcome, weights.stats | stats)

        grads, (outcome, stats) = jax.grad(objective, has_aux=True)(self.trainable(weights.params))
        return outcome, stats, grads

    def accumulated(self, weights: Weights, batch: Batch, training: Training) -> tuple[Outcome, Tree, Tree]:
        """`gradients`, over strided micro-batches, so that no example changes device."""
        if self.accumulate == 1:
            return self.gradients(weights, self.prepare(batch, training), training)
        if self.transform:  # which must see the whole batch. Otherwise only one micro-batch is held as floats
            batch = self.prepare(batch, training)

        def add(carry: tuple[Tree, Tree], index: jax.Array) -> tuple[tuple[Tree, Tree], Outcome]:
            def strided(x: jax.Array) -> jax.Array:
                return x.reshape(-1, self.accumulate, *x.shape[1:])[:, index]

            (stats, total), micro, part = (
                carry,
                _select(batch, strided),
                replace(training, example_ids=strided(example_ids)),
            )
            micro = micro if self.transform else self.prepare(micro, part)
            outcome, stats, grads = self.gradients(weights._replace(stats=stats), micro, part)
            return (stats, optax.tree.add_scale(total, 1 / self.accumulate, grads)), outcome

        example_ids, zeros = training.example_ids, optax.tree.zeros_like(self.trainable(weights.params))
        (stats, grads), outcomes = lax.scan(add, (weights.stats, zeros), jnp.arange(self.accumulate))
        return jax.tree.map(jnp.mean, outcomes), stats, grads

    def by_rounds(
        self, state: State, batch: Batch, training: Training, rate: jax.Array
    ) -> tuple[State, Outcome, Tree, Tree]:
        """The paper's variable batch size: one pass through the trunk, and K updates of the head."""
        layout, weights = self.sharded.layout, state.weights
        assert isinstance(layout, Rounds) and self.round_rate is not None

        def trunk(trainable: Tree) -> tuple[jax.Array, Tree]:
            now = weights._replace(params=weights.params | trainable)
            return self.sharded.apply(now, batch["image"], training, after=self.start, until=self.trunk_end)

        def head(trainable: Tree, features: jax.Array, turn: int) -> tuple[jax.Array, Outcome]:
            now = weights._replace(params=weights.params | trainable)
            logits, _ = self.sharded.apply(now, features, training, after=self.trunk_end, turn=turn)
            examples = replace(layout, only=turn).round_examples(len(features) // self.sharded.mesh.size)
            outcome = self.outcome_of(logits, _select(batch, lambda x: x[examples]))
            return outcome.loss, outcome

        features, backward, stats = jax.vjp(trunk, self.trainable(weights.params, "trunk"), has_aux=True)
        results = []
        for turn in range(layout.model):
            trainable = self.trainable(state.weights.params, "head")
            (grads, feature_grads), outcome = jax.grad(head, (0, 1), has_aux=True)(trainable, features, turn)
            state = self.update(state, "head", grads, rate * self.round_rate, outcome.loss)
            results.append((outcome, feature_grads, grads))
        outcome, feature_grads, head_grads = jax.tree.map(lambda *parts: sum(parts) / len(parts), *results)
        return state, outcome, weights.stats | stats, backward(feature_grads)[0] | head_grads

    def update(self, state: State, part: str, grads: Tree, rate: jax.Array, loss: jax.Array) -> State:
        params, transformation = (
            self.trainable(state.weights.params, part),
            optax.with_extra_args_support(self.make_optimizer(rate)),
        )
        try:
            updates, optimizer = transformation.update(
                self.trainable(grads, part), state.optimizer[part], params, value=loss
            )
        except TypeError as error:
            if "keyword-only argument" not in str(error):
                raise
            raise UserError(f"The optimizer needs more than a step's gradients and loss: {error}.") from error
        # Some optimizers' states change type at their first update, and the step must give what it takes.
        optimizer = jax.tree.map(_in_type_of, state.optimizer[part], optimizer)
        weights = state.weights._replace(params=state.weights.params | optax.apply_updates(params, updates))
        return state._replace(weights=weights, optimizer=state.optimizer | {part: optimizer})

    def tallied(self, tally: Tally, step: jax.Array, outcome: Outcome, grads: Tree, controls: Controls) -> Tally:
        diverges = (tally.diverged == 0) & ~(jnp.abs(outcome.loss) < self.loss_limit)
        return Tally(
            tally.loss + outcome.loss,
            tally.error + outcome.error,
            {name: alive | (grads[name]["bias"] != 0) for name, alive in tally.alive.items()},
            jnp.maximum(tally.request, controls.requests.max()),
            jnp.where(diverges, step, tally.diverged),
            jnp.where(diverges, outcome.loss, tally.diverged_loss),
        )

    @property
    def trunk_end(self) -> str:
        """The trunk's last layer."""
        return self.sharded.network.trunk_nodes[-1].name

    @property
    def start(self) -> str | None:
        """The layer whose output the batch holds, if it is not the image."""
        return self.trunk_end if self.cached else None

    @property
    def per_device(self) -> jax.NamedSharding:
        """The sharding of an array with an entry for each device."""
        return self.sharded.on(P(self.sharded.mesh.axis_names))

    def controls(self, seed: int, rates: np.ndarray, request: int = 0) -> Controls:
        """On the devices. Each process gives its own `request`."""
        requests = jax.make_array_from_callback(
            (self.sharded.mesh.size,), self.per_device, lambda _: np.int32([request])
        )
        return Controls(self.sharded.replicate(np.uint32(seed)), self.sharded.replicate(rates), requests)

    def trainable(self, tree: Tree, part: str = "all") -> Tree:
        """The layers that are not frozen: of the "trunk", of the "head", or of "all"."""
        network = self.sharded.network
        nodes = {"trunk": network.trunk_nodes, "head": network.head_nodes, "all": network.nodes}[part]
        return subtree([node for node in nodes if node.name not in self.frozen], tree)

    def begin(self, weights: Weights, step: Any = 0) -> State:
        """A stage's first state."""
        transformation, parts = (
            self.make_optimizer(jnp.float32(0)),
            ("all",) if self.round_rate is None else ("trunk", "head"),
        )
        optimizer = {part: transformation.init(self.trainable(weights.params, part)) for part in parts}
        if any(map(_is_lookahead, jax.tree.leaves(optimizer, _is_lookahead))):
            raise UserError(
                "optax.lookahead needs two sets of parameters. Leave it out, and average with `average=0.99`."
            )
        return State(jnp.int32(step), weights, weights if self.average else None, optimizer)

    def blank_tally(self) -> Tally:
        hidden = [n for n in self.sharded.network.nodes if n.name != CLASSIFIER and not isinstance(n.layer, Custom)]
        biases = self.trainable({n.name: n.parameters for n in hidden if "bias" in n.parameters})
        alive = {name: np.zeros(shapes["bias"], bool) for name, shapes in biases.items()}
        return Tally(np.float32(0), np.float32(0), alive, np.int32(0), np.int32(0), np.float32(0))

    @cached_property
    def state_shapes(self) -> State:
        """Shapes, types and shardings, without any memory."""
        state = jax.eval_shape(self.begin, weight_shapes(self.sharded.network))
        return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), state, self.sharded.shardings(state))

    def jit(self, cut: Cut) -> jax.stages.Wrapped:
        """`step(state, tally, inputs, controls)`, on the batch that `cut` makes. It consumes the state."""

        def step(state: State, tally: Tally, inputs: Any, controls: Controls) -> tuple[State, Tally]:
            return self(state, tally, lax.optimization_barrier(cut(inputs, state.step)), controls)

        state, everywhere = self.sharded.shardings(self.state_shapes), self.sharded.on(P())
        controls = Controls(everywhere, everywhere, self.per_device)
        return jax.jit(
            step,
            in_shardings=(state, everywhere, None, controls),
            out_shardings=(state, everywhere),
            donate_argnums=0,
            compiler_options=compiler_options(self.deterministic),
        )

    def trace(self, cut: Cut, inputs: Any) -> jax.stages.Traced:
        """For inputs of these shapes and shardings."""
        requests = jax.ShapeDtypeStruct((self.sharded.mesh.size,), np.int32)
        controls = Controls(np.uint32(0), np.zeros(RATES, np.float32), requests)
        return self.jit(cut).trace(self.state_shapes, self.blank_tally(), inputs, controls)


def _select(batch: Batch, choose: Callable[[jax.Array], jax.Array]) -> Batch:
    """Some of a batch's examples. What has no entry for each example, such as mixup's one weight, stays whole."""
    return jax.tree.map(lambda x: choose(x) if jnp.shape(x)[:1] == batch["label"].shape[:1] else x, batch)


def _checked(transformed: Any, batch: Batch) -> Batch:
    count, parts = len(batch["label"]), transformed if isinstance(transformed, dict) else {}
    if any(jnp.shape(parts.get(key, 0))[:1] != (count,) for key in ("image", "label")):
        raise UserError(f"The transform must return the batch: a dict whose 'image' and 'label' have {count} rows.")
    return transformed


def _is_lookahead(state: Any) -> bool:
    return isinstance(state, optax.LookaheadState)


def _in_type_of(old: jax.Array, new: Any) -> jax.Array:
    return new if getattr(new, "dtype", None) == old.dtype else jnp.asarray(new, old.dtype)
