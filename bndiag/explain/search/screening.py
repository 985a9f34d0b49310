"""Ranking the guesses for a segment with many layers, without running each.

Every guess changes a layer by a gain and a shift per channel, or by a gain per group. A few backward passes give the
Jacobian of the anchor by each of those, projected on the residual and on random directions orthogonal to it. So the
leftover of a guess is known to first order, at the cost of a dot product.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bndiag.exact.edits import Edits, LayerEdit
from bndiag.explain.causes.layer import variants_for
from bndiag.explain.causes.variant import Variant
from bndiag.explain.search.explanation import Guess
from bndiag.explain.search.segment import Segment
from bndiag.graph.steps import Step
from bndiag.numerics.formats import Array
from bndiag.runtimes import batch_norm
from bndiag.runtimes.float64_convolution import coarse_convolutions
from bndiag.runtimes.program import Value

_DIRECTIONS = 10
"""Each random projection costs a backward pass. Ten of them estimate a vector's length to about 25%."""
_MOST_SINGLES, _PAIRS_EXAMINED, _PAIRS_KEPT = 1500, 200, 4
"""Only the best single guesses are combined into pairs, and only the best few pairs are kept."""
_LARGEST_SINGLE = 3
"""A guess whose effect exceeds this multiple of the residual is left out of the pairs."""
_SIZE_PENALTY = 0.05
"""A guess's score grows by this for each factor of e between its effect and the residual."""
_PAIR_FACTOR, _PAIR_PENALTY = 2, 0.05
"""Among so many pairs, some fit by chance. So they rank behind a single cause that fits as well."""


def _directions(error: Tensor) -> list[Tensor]:
    """The first is the residual's. The others are random, orthogonal to it, and scaled to preserve lengths."""
    size, count = error.numel(), min(_DIRECTIONS, error.numel() - 1)
    random = torch.from_numpy(np.random.default_rng(0).standard_normal((size, count))).to(error)
    basis = torch.linalg.qr(torch.column_stack([error.flatten(), random])).Q.T
    return [error / error.norm(), *(axis.reshape(error.shape) * ((size - 1) / count) ** 0.5 for axis in basis[1:])]


def is_screened(original: LayerEdit, edit: LayerEdit) -> bool:
    """Whether the edit has the same groups and the same means, so that only its gains and shifts differ."""
    own, other = original.norm.formula, edit.norm.formula
    same_means = (own.centred, own.subtracts_mean) == (other.centred, other.subtracts_mean)
    return same_means and replace(edit.norm, formula=own) == original.norm


class Screen:
    """Ranks the guesses for the layers in `originals`, with the edits in `base` already made."""

    def __init__(self, segment: Segment, originals: Mapping[str, LayerEdit], base: Edits) -> None:
        self._segment, self._originals = segment, originals
        probes: dict[str, Tensor] = {}
        self._moments: dict[str, tuple[Array, Array]] = {}
        self._variances: dict[str, tuple[Tensor, int]] = {}

        def attach(step: Step, values: Mapping[str, Value], results: dict[str, Value]) -> None:
            site = segment.replay.sites.get(step.name)
            if site is None or site.layer not in originals:
                return
            original, x = originals[site.layer], segment.replay.layer_input(site, values, results).detach()
            if not original.norm.stores_statistics:
                if site.layer not in probes:  # The first call of a shared layer stands for all.
                    probes[site.layer], change = self._group_probe(site.layer, x)
                    results[site.output] = results[site.output] + change
                return
            x = original.norm.channels(x, original.parameters.scale.size)
            if site.layer not in probes:
                probes[site.layer] = x.new_zeros(2, x.shape[1], 1, requires_grad=True)
                mean, variance = batch_norm.batch_moments(x)
                self._moments[site.layer] = mean.cpu().numpy(), variance.cpu().numpy()
            (gain, shift), centre = probes[site.layer], torch.from_numpy(self._moments[site.layer][0]).to(x)
            change = torch.addcmul(shift, x - centre[:, None], gain)
            results[site.output] = results[site.output] + change.reshape(results[site.output].shape)

        anchor, replay = segment.anchor, segment.replay
        with torch.enable_grad(), coarse_convolutions() if segment.is_coarse else nullcontext():
            found = replay.run(
                [anchor.value],
                edits={**segment.accepted, **base},
                steps=segment.steps,
                known=segment.known,
                forced=segment.known,
                also=attach,
                gradients=True,
            )
            error = anchor.error(found[anchor.value])
            along = [(error * direction).sum() for direction in _directions(error.detach())]
        rows = [
            torch.autograd.grad(tensor, list(probes.values()), retain_graph=True, materialize_grads=True)
            for tensor in along
        ]
        self._slopes = {
            layer: torch.stack([row[index] for row in rows]).flatten(1).nan_to_num(0, 0, 0).cpu().numpy()
            for index, layer in enumerate(probes)
        }
        self.blind = [layer for layer, slopes in self._slopes.items() if not slopes.any()]
        """These layers lie before a step without a derivative, so the screen knows nothing of them."""
        self._residual = np.eye(len(rows))[0] * error.norm().item()

    def _group_probe(self, layer: str, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns zero perturbations of each group's gain and of each scale and bias, and the change they make."""
        norm, own = self._originals[layer].norm, self._originals[layer].parameters
        size, (groups, axes) = own.scale.size, norm.groups(x, own.scale.size)
        variance = replace(norm, formula=replace(norm.formula, unbiased=False)).moments(groups, axes)[1]
        self._variances[layer] = variance.flatten().cpu(), groups.numel() // variance.numel()
        probe = x.new_zeros(variance.numel() + 2 * size, requires_grad=True)
        gains, scales, biases = probe.split([variance.numel(), size, size])
        standard = norm.standardized(x, size, own.epsilon)
        gained = norm.channels((standard.reshape(groups.shape) * gains.reshape(variance.shape)).reshape(x.shape), size)
        change = gained * torch.from_numpy(own.scale).to(x)[:, None] + norm.channels(standard, size) * scales[:, None]
        return probe, (change + biases[:, None]).reshape(x.shape)

    def _group_line(self, layer: str, edit: LayerEdit) -> Array:
        """Returns each group's gain relative to the model's own, followed by the scale and the bias."""
        variance, count = self._variances[layer]

        def divisor(layer_edit: LayerEdit) -> Tensor:
            factor = count / max(count - 1, 1) if layer_edit.norm.formula.unbiased else 1
            return layer_edit.norm.divisor(variance * factor, layer_edit.parameters.epsilon)

        gains = (divisor(self._originals[layer]) / divisor(edit)).nan_to_num(1, 1, 1).numpy()
        return np.concatenate([gains, edit.parameters.scale, edit.parameters.bias])

    def _line(self, layer: str, edit: LayerEdit) -> Array:
        """Returns the layer's gains, followed by its outputs at the mean of its inputs."""
        if layer in self._variances:
            return self._group_line(layer, edit)
        (mean, variance), parameters = self._moments[layer], edit.parameters
        if edit.training:
            parameters = replace(parameters, mean=mean, variance=variance)
        gain = parameters.gain
        return np.concatenate([gain, (mean - parameters.mean) * gain + parameters.bias])

    def _effects(self) -> dict[tuple[Variant, float], dict[str, Array]]:
        found: dict[tuple[Variant, float], dict[str, Array]] = {}
        for layer, original in self._originals.items():
            before = self._line(layer, original)
            variants = variants_for(self._segment.replay.layers[layer], original)
            for variant in (variant for variant in variants if is_screened(original, variant.edit(original, 1.0))):
                for value in variant.starts or (0.0,):
                    effect = self._slopes[layer] @ (self._line(layer, variant.edit(original, value)) - before)
                    found.setdefault((variant, value), {})[layer] = effect
        return found

    def _score(self, effect: Array) -> float:
        """Estimates the fraction of the residual left. First order misjudges sizes, so direction counts most."""
        left, size = np.linalg.norm(self._residual + effect) / self._residual[0], np.linalg.norm(effect)
        if not (np.isfinite(size) and size > 0):
            return np.inf
        across = np.linalg.norm(effect[1:]) / size if effect[0] < 0 else 1.0
        return float(min(left, across + _SIZE_PENALTY * abs(np.log(size / self._residual[0]))))

    def guesses(self) -> list[tuple[Guess, ...]]:
        """Returns the hypotheses, best first: a variant in one layer or in all of them, and pairs of faults."""
        best: dict[tuple[Variant, tuple[str, ...]], tuple[float, tuple[Guess, ...]]] = {}
        singles: list[tuple[float, Guess, Array]] = []
        with np.errstate(all="ignore"):
            for (variant, value), effects in self._effects().items():
                options: dict[tuple[str, ...], Array] = {(layer,): effect for layer, effect in effects.items()}
                for kind in dict.fromkeys([None, *(self._originals[layer].norm.kind for layer in effects)]):
                    alike = tuple(layer for layer in effects if kind in (None, self._originals[layer].norm.kind))
                    options[alike] = np.sum([effects[layer] for layer in alike], axis=0)
                for layers, effect in options.items():
                    score, guess = self._score(effect), Guess(variant, layers, value)
                    if score < best.get((variant, layers), (np.inf,))[0]:
                        best[variant, layers] = score, (guess,)
                    if len(layers) == 1 and np.linalg.norm(effect) < _LARGEST_SINGLE * self._residual[0]:
                        singles.append((score, guess, effect))
        singles = sorted(singles, key=lambda single: single[0])[:_MOST_SINGLES]
        ranked = [*best.values(), *self._pairs([guess for _, guess, _ in singles], [array for _, _, array in singles])]
        return [guesses for _, guesses in sorted(ranked, key=lambda scored: scored[0])]

    def _pairs(self, guesses: list[Guess], effects: list[Array]) -> list[tuple[float, tuple[Guess, ...]]]:
        if len(guesses) < 2:
            return []
        halves = np.stack(effects) / self._residual[0] + np.eye(len(self._residual))[0] / 2
        squares = (halves**2).sum(1)
        left = np.sqrt(np.abs(squares[:, None] + squares + 2 * halves @ halves.T))
        layers = np.array([guess.layers[0] for guess in guesses])
        left[layers[:, None] >= layers] = np.inf
        found: dict[object, tuple[float, tuple[Guess, ...]]] = {}
        for flat in np.argsort(left, axis=None)[:_PAIRS_EXAMINED]:
            pair = tuple(guesses[index] for index in np.unravel_index(flat, left.shape))
            if np.isfinite(left.flat[flat]) and len(found) < _PAIRS_KEPT:
                score = _PAIR_FACTOR * left.flat[flat] + _PAIR_PENALTY
                found.setdefault(tuple((c.variant, c.layers) for c in pair), (score, pair))
        return list(found.values())
