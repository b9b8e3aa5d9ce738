"""Both objectives written plainly, without Pyro, stacking or padding. They read the models' own weights."""

import numpy as np
import torch
from torch.distributions import Gamma, MultivariateNormal, Normal, kl_divergence
from torch.nn import functional as F

from pyro_ehr.nn.quantiles import KNOTS, SPACING


def linear(layer, lane, x):
    return x @ layer.weight[lane] + layer.bias[lane, 0]


def divergence(q, p, value, analytic):
    return (kl_divergence(q, p) if analytic else q.log_prob(value) - p.log_prob(value)).sum()


def label_log_factor(score, label, exponent=0.0, positive_weight=1.0):
    """Eqs. 25-26 of the first paper, and the class weight of the second."""
    right = score.sigmoid() if label else 1 - score.sigmoid()
    return (positive_weight if label else 1.0) * (1 - right) ** exponent * right.log()


def step_weight(model, steps, additive=False):
    schema = model.schema
    usual, power = schema.usual_steps, model.settings.late_emphasis
    if additive:
        events = schema.labelled * min(schema.event_rate, 1 - schema.event_rate)
        power *= np.interp(events, [0, 200], [4, 0.5]) if schema.window else 0.5
    weights = torch.arange(1.0, usual + 1, dtype=torch.float64) ** power
    return (weights / weights.sum())[steps.clamp(max=usual - 1)]


def token(model, member, series, context):
    embedding, series = model.embedding, series * relevance(model) if model.additive else series
    return linear(embedding.series, member, series.flatten(1)) + 2 * linear(embedding.context, member, context)


def relevance(model):
    """The size at which the network sees each feature."""
    logs = model.additive.log_factors[: len(model.schema.features)]
    return (logs - logs.mean()).exp().clamp(max=3)


def additive_scales(model):
    """The prior standard deviations of the steady weights and then of the drifting ones, column by column."""
    additive, schema, summaries, size = model.additive, model.schema, model.summaries, model.settings.effect_scale
    factors = additive.log_factors.exp()
    of_source = dict(zip(additive.sources, factors, strict=False))
    *of_channel, of_context, of_context_ramps, of_all = factors[len(of_source) :]
    of_lines, of_ramps = of_channel[: -summaries.graded], of_channel[-summaries.graded :]
    assert len(of_lines) == summaries.channels - summaries.extremes
    features = torch.stack([of_source[name] for name in schema.features]) * (35 / len(schema.features)) ** 0.5
    context = torch.stack(
        [of_source[name] for name in [*schema.static_columns, *schema.treatments * 3, "time", "time"]]
    )
    lines = [features * factor for factor in of_lines] + [additive.CONTEXT_GAIN * context * of_context]
    ramps = torch.cat([features * factor for factor in of_ramps] + [context * of_context_ramps])
    steady = size * of_all * torch.cat(lines + [additive.RAMP_GAIN * ramps] * len(additive.ramps.offsets))
    return F.pad(steady, (0, 1), value=additive.INTERCEPT_SCALE).repeat(2)


def additive_posterior(model, noise):
    """q(effects) as a dense Gaussian, and its draw from `noise`."""
    additive, scales, gains = model.additive, additive_scales(model), model.additive.log_information.exp()
    diagonal, factor = 1 + gains[0] * additive.rest * scales**2, scales[:, None] * additive.factor * gains[1:]
    precision = diagonal.diag() + factor @ factor.T
    # Which root of the covariance makes a draw is the distribution's own choice. Its tests show that it is one.
    own = additive.posterior()
    return MultivariateNormal(own.mean, precision_matrix=precision), own.from_noise(noise)


def additive_log_factor(model, weights, series, context, label):
    """`context` ends with 1/2 plus half the log of the share of a usual stay that has passed."""
    additive, rate = model.additive, torch.tensor(model.schema.event_rate, dtype=torch.float64)
    graded = torch.cat([series[:, -model.summaries.graded :].flatten(1), context], 1)
    ramps = torch.cat([(graded * additive.ramps.slopes + offset).clamp(-1, 1) for offset in additive.ramps.offsets], 1)
    lines = [series[:, model.summaries.extremes :].flatten(1), context - additive.context_centre]
    columns = F.pad(torch.cat([*lines, ramps - additive.ramps.centres], 1), (0, 1), value=1.0)
    steady, drifting = weights.chunk(2)
    return label_log_factor(rate.logit() + columns @ steady + (context[:, -1] - 0.5) * (columns @ drifting), label)


def emission_log_factor(model, batch, mean, scale):
    """The hidden cells' pinball loss as a log density, from estimates [stay, time, feature]."""
    if not model.learns_emission:
        return 0.0
    knots = model.emission(mean, scale, batch)
    levels = Normal(0.0, 1.0).cdf((torch.arange(KNOTS, dtype=torch.float64) - KNOTS // 2) * SPACING)
    error = batch.target_values[:, None] - knots
    loss = torch.maximum(levels * error, (levels - 1) * error).sum(1)
    unit = scale.flatten()[batch.targets].clamp(min=0.1)
    return -model.weights["emission"] * (loss / unit + unit.log() / SPACING).sum()


def global_terms(model, guide, noise, penalised, analytic):
    """The read-out's weights, the additive expert's, and the terms that belong to no stay."""
    q = Normal(guide.weight_mean, guide.weight_log_scale.exp())
    weights = q.loc + q.scale * noise["weights"]
    kl = divergence(q, Normal(torch.zeros_like(weights), model.weight_scale), weights, analytic)
    squares = sum(p.square().sum() for part in penalised for name, p in part.named_parameters() if "bias" not in name)
    total = -model.weights["weights"] * kl - model.weights["penalty"] * model.precision * squares / 2
    if not model.additive:
        return weights, None, total
    q, effects = additive_posterior(model, noise["effects"])
    prior = MultivariateNormal(torch.zeros_like(effects), scale_tril=torch.eye(len(effects)).to(effects))
    # The density of log(precision), which the model gives up to the constant that makes it -shape at 0.
    logs, shape = -2 * model.additive.log_factors, effects.new_tensor(model.settings.relevance_prior / 2)
    hyperprior = Gamma(shape, shape).log_prob(logs.exp()) + logs - Gamma(shape, shape).log_prob(1 + 0 * logs) - shape
    total = total - divergence(q, prior, effects, analytic) + model.weights["penalty"] * hyperprior.sum()
    return weights, effects * additive_scales(model), total


def gaussian(net, lane, x):
    for depth, layer in enumerate(net.hidden):
        x = linear(layer, lane, x)
        if net.norms:
            norm = net.norms[depth]
            gain, shift = (part.view(-1, x.shape[1])[lane] for part in (norm.weight, norm.bias))
            x = (x - x.mean(0)) / (x.var(0, correction=0) + norm.EPSILON).sqrt() * gain + shift
        x = x.relu()
    mean, raw = linear(net.output, lane, x).chunk(2, -1)
    return Normal(mean, raw.exp() + net.floor)


def vrnn_step(model, guide, lane, x, m, delta, context, h, noise, analytic):
    """Algorithm 1 for the stays that have this step. Returns eq. 23, x-hat, sigma and the next h."""
    settings, filler, cell = model.settings, model.filler, model.cell
    past = h if settings.latent == "vrnn" else 0 * h
    prior = gaussian(model.prior, lane, past)  # 3
    q = gaussian(guide.encoder, lane, torch.cat([linear(model.value_features, lane, x).tanh(), past], 1))  # 4
    z = q.loc + q.scale * noise
    z_features = linear(model.latent_features, lane, z).tanh()
    p = gaussian(model.decoder, lane, torch.cat([z_features, past], 1))  # 6
    gamma = torch.exp(-linear(filler.decay, lane, delta / model.schema.usual_steps).relu())  # 8
    beta = linear(filler.blend, lane, torch.cat([gamma, m], 1)).sigmoid()  # 9
    c = beta * x + (1 - beta) * p.loc  # 10
    regression = filler.regression.weight[lane]
    c_tilde = p.loc @ (regression - regression.diagonal().diag()) + filler.regression.bias[lane]  # 11
    c_hat = F.conv1d(torch.stack([c, c_tilde], 1), filler.mix[lane, ..., None], filler.shift[lane, :, 0]).amax(1)  # 12
    x_hat, u = m * x + (1 - m) * c_hat, (1 - m) * p.scale  # 13, 14
    inputs, known = [linear(model.value_features, lane, x_hat).tanh(), z_features], context
    if settings.uncertainty_gate:
        weight = model.attention.weight[lane]
        weight = weight if settings.attention == "full" else weight[0].diag()
        inputs.insert(1, torch.exp(-(u @ weight + model.attention.bias[lane]).relu()))  # 21
        known = torch.cat([m, context], 1)
    to_reset, to_update, to_new = (torch.cat(inputs, 1) @ cell.input[lane] + linear(cell.known, lane, known)).chunk(
        3, 1
    )
    reset_weight, update_weight = cell.gates[lane].chunk(2, 1)
    reset, update = (to_reset + h @ reset_weight).sigmoid(), (to_update + h @ update_weight).sigmoid()  # 16, 17
    h = (1 - update) * h + update * (to_new + (reset * h) @ cell.candidate[lane]).tanh()  # 18, 19
    return (p.log_prob(x) * m).sum() - divergence(q, prior, z, analytic), x_hat, p.scale, h


def vrnn_lane(model, guide, batch, lane, noise, analytic):
    """One member in one direction: its ELBO, and for each stay x-hat and sigma in time order, and its states."""
    settings, lengths, backward = model.settings, batch.lengths, lane >= model.settings.members
    records = []
    for stay, length in enumerate(lengths):
        x, m = batch.values[stay, :length], batch.mask[stay, :length].double()
        x, m = (x.flip(0), m.flip(0)) if backward else (x, m)
        delta = [torch.ones_like(x[0])]
        for before in m[:-1]:
            delta.append(1 + (1 - before) * delta[-1])  # 2
        context = x.new_zeros(length, settings.hidden * settings.summaries)
        if settings.summaries and not backward:
            context = F.gelu(token(model, lane, *(part[stay, :length] for part in model.summaries(batch)[:2])))
        records.append((x, m, torch.stack(delta).clamp(max=model.schema.usual_steps), context))

    elbo, steps = 0.0, [[] for _ in lengths]
    for t in range(lengths.max()):
        alive = [stay for stay, length in enumerate(lengths) if t < length]
        given = [torch.stack([records[stay][part][t] for stay in alive]) for part in range(4)]
        h = torch.stack([steps[stay][-1][2] if t else given[0].new_zeros(settings.hidden) for stay in alive])
        term, *results = vrnn_step(model, guide, lane, *given, h, noise[f"z_{t}"][alive, lane], analytic)
        elbo = elbo + term
        for stay, *own in zip(alive, *results, strict=True):
            steps[stay].append(own)
    stacked = [[torch.stack(part) for part in zip(*own, strict=True)] for own in steps]
    return elbo, [(x.flip(0), s.flip(0), h) if backward else (x, s, h) for x, s, h in stacked]


def vrnn_loss(model, guide, batch, noise, analytic):
    settings, weight, members = model.settings, model.weights, model.settings.members
    penalised = [model.embedding] if settings.summaries else []
    rows, effects, shared = global_terms(model, guide, noise, penalised, analytic)
    lanes = range(members * settings.directions)
    elbos, runs = zip(*(vrnn_lane(model, guide, batch, lane, noise, analytic) for lane in lanes), strict=True)
    total, estimates = weight["elbo"] * sum(elbos), batch.values.new_zeros(2, len(lanes), *batch.values.shape)

    def focal(row, h, label):
        return label_log_factor(h @ row[:-1] + row[-1] + model.base_score, label, settings.focal_exponent)  # 22

    for stay, length in enumerate(batch.lengths):
        x_hat, sigma, states = (torch.stack(part) for part in zip(*(run[stay] for run in runs), strict=True))
        estimates[:, :, stay, :length] = torch.stack([x_hat, sigma])
        if settings.directions == 2:
            total = total - weight["consistency"] * (x_hat[:members] - x_hat[members:]).abs().mean((1, 2)).sum()
        if not batch.labelled[stay]:
            continue
        label, probed = batch.labels[stay], states.detach() if settings.trajectory_probe else states
        running, final = sum(focal(rows[member], probed[member], label) for member in range(members)), 0.0
        if model.additive:
            inputs = (part[stay, :length] for part in model.summaries(batch)[:2])
            final = additive_log_factor(model, effects, *inputs, label) @ step_weight(model, torch.arange(length), True)
        if len(rows) > members:
            final = final + sum(focal(rows[members + lane], states[lane, -1], label) for lane in lanes)
        total = total + weight["outcome"] * (running @ step_weight(model, torch.arange(length)) + final)
    errors = estimates[0].flatten(1)[:, batch.targets] - batch.target_values
    total = total - weight["imputation"] * errors.abs().sum()  # 24
    total = total + emission_log_factor(model, batch, *estimates.mean(1))
    return -(shared + total * model.schema.stays / len(batch))


def dense_gp(model, batch, stay):
    """log p(x), and the filtered mean, the filtered variance and the smoothed mean, each [time, feature]."""
    gp, shape = model.gp, batch.values.shape[1:]
    ends = torch.from_numpy(model.schema.times(batch.steps))[:, None]
    pairs = zip(gp.time_kernels, gp.feature_kernels, strict=True)
    prior = sum(torch.kron(k(ends).to_dense().contiguous(), b.covar_matrix.to_dense()) for k, b in pairs)
    noisy, seen = prior + gp.likelihood.noise.repeat(batch.steps).diag(), batch.mask[stay].flatten().nonzero()[:, 0]
    values, means, variances = batch.values[stay].flatten(), [], []
    for t in range(batch.steps):
        known = seen[seen // shape[1] <= t]
        gain = torch.linalg.solve(noisy[known][:, known], prior[known])
        means.append((values[known] @ gain).view(shape))
        variances.append((prior.diagonal() - (gain * prior[known]).sum(0)).view(shape)[t])
    marginal = torch.distributions.MultivariateNormal(0 * values[seen], noisy[seen][:, seen])
    filtered = torch.stack([mean[t] for t, mean in enumerate(means)])
    return marginal.log_prob(values[seen]), filtered, torch.stack(variances), means[-1]


def transformer(head, member, x):
    later = torch.ones(len(x), len(x)).triu(1).bool()
    for layer in head.layers:
        projected = linear(layer.project, member, F.layer_norm(x, x.shape[1:])).chunk(3, 1)
        attended = [
            (q @ k.T / q.shape[1] ** 0.5).masked_fill(later, -torch.inf).softmax(1) @ v
            for q, k, v in zip(*(part.chunk(layer.heads, 1) for part in projected), strict=True)
        ]
        x = x + linear(layer.merge, member, torch.cat(attended, 1))
        x = x + linear(layer.narrow, member, F.gelu(linear(layer.widen, member, F.layer_norm(x, x.shape[1:]))))
    return x


def mgpms_outcome(model, batch, stay, rows, effects, grid, spread):
    """One stay's log factor for one filtered `grid` [stay, time, feature], with the tokens in phase with its end."""
    settings, length, label, rate = model.settings, batch.lengths[stay], batch.labels[stay], model.schema.event_rate
    steps, total, additive = torch.arange((length - 1) % model.stride, length, model.stride), 0.0, 0.0
    if settings.summaries:
        inputs = [part[stay, steps] for part in model.summaries(batch, None, (grid, spread))[:2]]
        additive = additive_log_factor(model, effects, *inputs, label) @ step_weight(model, steps, True)
    else:
        inputs, column = (grid[stay, steps], batch.treatments[stay, steps]), torch.arange(settings.width).double()
        angles = steps[:, None] / 10_000 ** (column // 2 * 2 / settings.width)
        positions = torch.where(column % 2 == 0, angles.sin(), angles.cos())
    for member, row in enumerate(rows):
        x = token(model, member, *inputs)
        h = transformer(model.head, member, F.gelu(x) if settings.summaries else x + positions)
        if settings.readout == "triangular":
            by_step, static = row[: model.schema.steps * settings.width], batch.static[stay]
            score = torch.stack([by_step[: h[: t + 1].numel()] @ h[: t + 1].flatten() for t in range(length)])
            score = score + row[len(by_step) : -1] @ static
        else:
            score = h @ row[:-1]
        balance = (1 - rate) / rate if settings.class_weights else 1.0
        total = total + label_log_factor(score + row[-1] + model.base_score, label, positive_weight=balance)
    return (total @ step_weight(model, steps) + additive) * model.stride


def mgpms_loss(model, guide, batch, noise, analytic):
    rows, effects, shared = global_terms(model, guide, noise, [model.embedding, model.head], analytic)
    stays = range(len(batch))
    likelihood, mean, variance, smoothed = map(
        torch.stack, zip(*(dense_gp(model, batch, s) for s in stays), strict=True)
    )
    grids, spread = mean[None], variance.sqrt()
    if model.settings.draws:
        # How noise becomes a draw is the solver's own choice. Its tests show the draws' law and gradient.
        grids = model.gp.condition(batch).draws(noise["paths"].transpose(0, 1), causal=True)
    if not model.settings.joint:
        grids, spread = grids.detach(), spread.detach()
    labelled = [stay for stay in stays if batch.labelled[stay]]
    outcome = sum(mgpms_outcome(model, batch, s, rows, effects, g, spread) for s in labelled for g in grids)
    total = model.weights["measurements"] * likelihood.sum() + model.weights["outcome"] * outcome / len(grids)
    scale = (variance + model.gp.likelihood.noise).sqrt()
    total = total + emission_log_factor(model, batch, smoothed.detach(), scale.detach())
    return -(shared + total * model.schema.stays / len(batch))
