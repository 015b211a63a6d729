"""The training step: a pure function, and one jit (what used to be called pjit) over the mesh."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

from alexnet_jax.augment.pipeline import augment
from alexnet_jax.config import Augment, Optimizer, Preprocessing
from alexnet_jax.model.layers import CLASSIFIER
from alexnet_jax.model.module import normalise, weight_shapes
from alexnet_jax.model.sublayers import Training
from alexnet_jax.model.trained import Tree, Weights
from alexnet_jax.ops.backend import compiler_options
from alexnet_jax.parallel.layouts import Rounds
from alexnet_jax.parallel.sharded import Sharded, own
from alexnet_jax.training.optimizers import update_rule

CACHED = jnp.bfloat16  # the type in which a frozen trunk's features are kept


class State(NamedTuple):
    weights: Weights
    average: Weights | None
    optimizer: dict[str, optax.OptState]  # "trunk" and "head", which may be updated at different times


class Controls(NamedTuple):
    """The scalars that the host sets for each step."""

    seed: Any
    step: Any
    rate: Any


class Fit(NamedTuple):
    loss: jax.Array
    error: jax.Array  # top-1, on the batch as augmented and under dropout


class Metrics(NamedTuple):
    loss: jax.Array
    error: jax.Array
    alive: dict[str, jax.Array]  # for each layer's units, whether any gradient reached them
    stop: jax.Array  # whether any process was told to stop


@dataclass(frozen=True, eq=False)
class Step:
    """Everything about a step that is fixed when it is compiled."""

    model: Sharded
    preprocessing: Preprocessing
    optimizer: Optimizer = Optimizer()
    precision: str = "float32"
    augmentation: Augment = Augment()
    pca: np.ndarray | None = None
    label_smoothing: float = 0.0
    average: float = 0.0
    accumulate: int = 1
    frozen: frozenset[str] = frozenset()
    cached: bool = False  # the batch holds the trunk's features, not images
    deterministic: bool = False
    round_rate: float | None = None  # update the head after each round, at this multiple of the rate

    def __call__(
        self, state: State, inputs: jax.Array, labels: jax.Array, controls: Controls, stop: jax.Array
    ) -> tuple[State, Metrics]:
        key = jax.random.fold_in(jax.random.key(controls.seed), controls.step)
        training = Training(key, jnp.arange(len(labels)), self.frozen)
        if self.round_rate is None:
            fit, stats, grads = self.accumulated(state.weights, inputs, labels, training)
            state = self.update(state, "head", grads, controls.rate)
        else:
            state, fit, stats, grads = self.by_rounds(state, inputs, labels, training, controls.rate)
        state = self.update(state, "trunk", grads, controls.rate)
        state = state._replace(weights=state.weights._replace(stats=stats))
        if state.average:
            decay = jnp.minimum(self.average, (1 + controls.step) / (10 + controls.step))  # forget the start
            state = state._replace(average=optax.incremental_update(state.weights, state.average, 1 - decay))
        alive = {name: g["bias"] != 0 for name, g in grads.items() if "bias" in g and name != CLASSIFIER}
        return state, Metrics(*fit, alive, stop.any())

    def features(self, weights: Weights, inputs: jax.Array, training: Training) -> tuple[jax.Array, Tree]:
        if self.cached:
            return inputs.astype(self.precision), {}
        return self.model.apply(
            weights,
            self.prepare(inputs, training.places, training.key),
            training,
            until=self.model.network.trunk_nodes[-1].name,
        )

    def prepare(self, images: jax.Array, places: jax.Array, key: jax.Array | None = None) -> jax.Array:
        """One device's uint8 crops as the network's input, augmented if there is a key."""
        if key is not None:
            keys = jax.vmap(partial(jax.random.fold_in, jax.random.split(key)[1]))(places)
            images = augment(images, keys, self.augmentation, np.zeros((3, 3)) if self.pca is None else self.pca)
        return normalise(images, self.preprocessing).astype(self.precision)

    def fit(self, logits: jax.Array, labels: jax.Array) -> Fit:
        targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[1]), self.label_smoothing)
        if self.model.network.loss == "logistic":
            losses = optax.sigmoid_binary_cross_entropy(logits, targets).sum(1)
        else:
            losses = optax.softmax_cross_entropy(logits, targets)
        return Fit(losses.mean(), (logits.argmax(1) != labels).mean())

    def gradients(
        self, weights: Weights, inputs: jax.Array, labels: jax.Array, training: Training
    ) -> tuple[Fit, Tree, Tree]:
        """The fit, the new statistics, and the gradients of what is not frozen."""

        def objective(learning: Tree) -> tuple[jax.Array, tuple[Fit, Tree]]:
            now = weights._replace(params=weights.params | learning)
            features, trunk_stats = self.features(now, inputs, training)
            logits, head_stats = self.model.apply(
                now, features, training, after=self.model.network.trunk_nodes[-1].name
            )
            fit = self.fit(logits, labels)
            return fit.loss, (fit, weights.stats | trunk_stats | head_stats)

        grads, (fit, stats) = jax.grad(objective, has_aux=True)(self.learning(weights.params))
        return fit, stats, grads

    def accumulated(
        self, weights: Weights, inputs: jax.Array, labels: jax.Array, training: Training
    ) -> tuple[Fit, Tree, Tree]:
        """`gradients`, over micro-batches. Each takes every so-manyth example, so none changes device."""
        if self.accumulate == 1:
            return self.gradients(weights, inputs, labels, training)

        def add(carry: tuple[Tree, Tree], micro: tuple[jax.Array, ...]) -> tuple[tuple[Tree, Tree], Fit]:
            (stats, total), (inputs, labels, places) = carry, micro
            now = weights._replace(stats=stats)
            fit, stats, grads = self.gradients(now, inputs, labels, replace(training, places=places))
            return (stats, optax.tree.add_scale(total, 1 / self.accumulate, grads)), fit

        batch = inputs, labels, training.places
        micros = tuple(x.reshape(-1, self.accumulate, *x.shape[1:]).swapaxes(0, 1) for x in batch)
        zeros = optax.tree.zeros_like(self.learning(weights.params))
        (stats, grads), fits = jax.lax.scan(add, (weights.stats, zeros), micros)
        return jax.tree.map(jnp.mean, fits), stats, grads

    def by_rounds(
        self, state: State, inputs: jax.Array, labels: jax.Array, training: Training, rate: jax.Array
    ) -> tuple[State, Fit, Tree, Tree]:
        """The paper's variable batch size: one pass through the trunk, and K updates of the head."""
        layout, weights = self.model.layout, state.weights
        assert isinstance(layout, Rounds) and self.round_rate is not None

        def trunk(learning: Tree) -> tuple[jax.Array, Tree]:
            return self.features(weights._replace(params=weights.params | learning), inputs, training)

        def head(learning: Tree, features: jax.Array, turn: int) -> tuple[jax.Array, Fit]:
            logits, _ = self.model.apply(
                Weights(weights.params | learning, {}),
                features,
                training,
                after=self.model.network.trunk_nodes[-1].name,
                turn=turn,
            )
            examples = replace(layout, only=turn).round_examples(len(labels) // self.model.mesh.size)
            fit = self.fit(logits, labels[examples])
            return fit.loss, fit

        features, backward, stats = jax.vjp(trunk, self.learning(weights.params, "trunk"), has_aux=True)
        results = []
        for turn in range(layout.model):
            learning = self.learning(state.weights.params, "head")
            (grads, feature_grads), fit = jax.grad(head, (0, 1), has_aux=True)(learning, features, turn)
            state = self.update(state, "head", grads, rate * self.round_rate)
            results.append((fit, feature_grads))
        fit, feature_grads = jax.tree.map(lambda *parts: sum(parts) / len(parts), *results)
        return state, fit, weights.stats | stats, backward(feature_grads)[0]

    def update(self, state: State, part: str, grads: Tree, rate: jax.Array) -> State:
        params, rule = self.learning(state.weights.params, part), update_rule(self.optimizer, rate)
        updates, optimizer = rule.update(self.learning(grads, part), state.optimizer[part], params)
        weights = state.weights._replace(params=state.weights.params | optax.apply_updates(params, updates))
        return state._replace(weights=weights, optimizer=state.optimizer | {part: optimizer})

    def learning(self, tree: Tree, part: str | None = None) -> Tree:
        """The layers that are not frozen: of the "trunk", of the "head", or of both."""
        network = self.model.network
        nodes = {"trunk": network.trunk_nodes, "head": network.head_nodes, None: network.nodes}[part]
        return own(tuple(node for node in nodes if node.name not in self.frozen), tree)

    def begin(self, weights: Weights) -> State:
        """A stage's first state."""
        rule = update_rule(self.optimizer, 0.0)
        optimizer = {part: rule.init(self.learning(weights.params, part)) for part in ("trunk", "head")}
        return State(weights, weights if self.average else None, optimizer)

    def started(self, weights: Weights) -> State:
        """`begin`, born sharded. It takes over the memory of `weights`."""
        return jax.jit(self.begin, out_shardings=self.model.shardings(self.state_shapes), donate_argnums=0)(weights)

    @cached_property
    def state_shapes(self) -> State:
        """Shapes, types and shardings, without any memory."""
        state = jax.eval_shape(self.begin, weight_shapes(self.model.network))
        return jax.tree.map(lambda x, sharding: x.update(sharding=sharding), state, self.model.shardings(state))

    @cached_property
    def jitted(self) -> jax.stages.Wrapped:
        model, state = self.model, self.model.shardings(self.state_shapes)
        inputs, everyone = model.on(model.batch if self.cached else model.batch), model.on(P())
        return jax.jit(
            self.__call__,
            in_shardings=(state, inputs, model.on(model.batch), everyone, model.on(P(model.mesh.axis_names))),
            out_shardings=(state, everyone),
            donate_argnums=0,
            compiler_options=compiler_options(self.deterministic),
        )

    def lower(self, batch: int) -> jax.stages.Lowered:
        array, network = jax.ShapeDtypeStruct, self.model.network
        images = array((batch, *network.nodes[0].input), np.uint8)
        features = array((batch, *network.trunk_nodes[-1].output), CACHED)
        controls = Controls(array((), np.uint32), array((), np.int32), array((), np.float32))
        labels, stop = array((batch,), np.int32), array((self.model.mesh.size,), bool)
        return self.jitted.lower(self.state_shapes, features if self.cached else images, labels, controls, stop)
