"""Fitting of each model type to a track, with calibration on the held-out folds."""

from dataclasses import replace

import torch
from torch import Tensor

from skyvigil.engine.settings import Settings
from skyvigil.engine.trainers import broadcast_from_rank_zero
from skyvigil.engine.training import fit_module
from skyvigil.flight.data.examples import Layout, Track
from skyvigil.flight.metrics import RolloutResult, compute_column_std, count_steps
from skyvigil.flight.model.dynamics import Dynamics, compute_raw_widths
from skyvigil.flight.model.stepper import Layer, Perceptrons, Stepper, convert_to_internal_state
from skyvigil.flight.training.lightning_modules import StepperModule, Windows
from skyvigil.flight.training.mirror import mirror_ticks
from skyvigil.flight.variables import FORCE, VELOCITY
from skyvigil.io.errors import UserError

_MAX_REGRESSION_ROWS = 60_000
_MAX_CALIBRATION_STARTS = 12_000
_MIN_WINDOW_COUNT = 20
_RIDGE_PENALTIES = (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0)
_STATE_LAGS = 2
_CALIBRATION_HORIZON_S = 5.0
_BOUNDS_MARGIN_FRACTION = 0.2
# Subsample sizes for the loss weights and for the comparison of candidate models.
_MAX_LOSS_WEIGHT_STARTS, _MAX_SELECTION_STARTS = 4000, 3000
# The default of updates= grows with the number of start ticks, between these limits.
_MIN_UPDATES, _MAX_UPDATES, _STARTS_PER_UPDATE = 150, 2800, 5
# The fraction of held-out errors that the prediction intervals contain.
_INTERVAL_COVERAGE = 0.9
# The envelope extends each channel's training range by this fraction, and the largest squared
# Mahalanobis distance by this factor.
_ENVELOPE_MARGIN_FRACTION, _ENVELOPE_DISTANCE_FACTOR = 0.05, 1.2
# Added to the covariance's eigenvalues, so that the whitening of collinear channels is finite.
_WHITENING_RIDGE = 0.02


def _subsample_rows(rows: Tensor, max_count: int) -> Tensor:
    return rows[:: 1 + len(rows) // max_count]


def _compute_rollout_bounds(ticks: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Return the `(states, 1)` limits of a rollout: the training range plus a margin."""
    minimum, maximum = ticks[:, : len(layout.state) + 3].aminmax(dim=0)
    low, high = (
        minimum - _BOUNDS_MARGIN_FRACTION * (maximum - minimum),
        maximum + _BOUNDS_MARGIN_FRACTION * (maximum - minimum),
    )
    low[:3], high[:3] = -2, 2
    for channel, name in enumerate(layout.state, 3):
        if name in ("airspeed", "gps_speed"):
            low[channel] = low[channel].clamp_min(minimum[channel].clamp_max(0))
    return low[:, None], high[:, None]


class Fitter:
    """Fits ensembles in which member e is trained without fold e, and calibrated on it."""

    def __init__(self, track: Track, settings: Settings, device: torch.device):
        self.track, self.settings, self.device = track, settings, device
        layout, self.members = track.layout, settings["members"]
        self.fold = track.assign_folds(self.members)
        internal_state = convert_to_internal_state(
            torch.cat([track.state[:1], track.state]).t()[..., None], layout.tick_s
        )
        ticks = torch.cat([internal_state[..., 0].t(), track.controls], 1)
        ticks[track.ticks_before == 0, 3:6] = 0
        index, member_available_ticks = torch.arange(len(ticks)), []
        for is_held_out in self.fold == torch.arange(self.members)[:, None]:
            ticks_since_fold = index - torch.where(is_held_out, index, -len(index)).cummax(0)[0]
            ticks_until_fold = (
                torch.where(is_held_out, index, 2 * len(index)).flip(0).cummin(0)[0].flip(0)
                - index
                - 1
            )
            has_history = (
                torch.minimum(ticks_since_fold - 1, track.ticks_before) >= layout.history - 1
            )
            member_available_ticks.append(
                torch.where(has_history, torch.minimum(ticks_until_fold, track.ticks_after), -1)
            )
        available_ticks = torch.stack(member_available_ticks)
        if (available_ticks >= layout.ticks).sum(1).min() < _MIN_WINDOW_COUNT:
            raise UserError(
                f"The {len(ticks) * layout.tick_s:.0f} s of flight are too few or too broken by "
                f"gaps to learn from: each of members={self.members} requires "
                f"{_MIN_WINDOW_COUNT} gap-free windows. Use a longer log."
            )
        supported_steps = (
            available_ticks.sort(1)[0][:, -_MIN_WINDOW_COUNT].min() // layout.ticks
        ).item()
        self.max_steps = int(min(supported_steps, count_steps(settings["rollout_s"], layout)))
        self.windows = Windows(
            ticks.to(device),
            track.measured.to(device),
            available_ticks.to(device),
            layout.history - 1,
        )
        starts = track.starts(layout.ticks)
        self.starts = _subsample_rows(
            starts[track.measured[starts + layout.ticks]], _MAX_REGRESSION_ROWS
        ).to(device)

    def _create_stepper(self, model: str, is_physical: bool) -> Stepper:
        layout: Layout = self.track.layout
        ticks, state_count = self.windows.ticks, len(layout.state) + 3

        def find_channel(*names: str) -> int:
            return layout.state.index(names[0]) + 3 if set(names) <= set(layout.state) else -1

        low, high = _compute_rollout_bounds(ticks, layout)
        has_attitude = bool(self.track.state[:, :2].any())
        stepper = Stepper(
            tick_s=layout.tick_s,
            ticks=layout.ticks,
            states=state_count,
            state_lags=min(1 if model == "mlp" else _STATE_LAGS, layout.history - 2),
            is_still=model == "dummy",
            is_physical=is_physical,
            is_linear=True,
            force_at=find_channel(*FORCE),
            velocity_at=find_channel(*VELOCITY) if has_attitude else -1,
            climb_at=find_channel("climb"),
            speed_at=next(
                (find_channel(n) for n in ("airspeed", "u", "gps_speed") if find_channel(n) >= 0),
                -1,
            ),
            centre=ticks.mean(0)[:, None],
            scale=compute_column_std(ticks)[:, None],
            low=low,
            high=high,
        )
        return stepper

    def _fit_ridge(self, features: Tensor, target: Tensor, weights: Tensor) -> Tensor:
        """Return `(E, K, F + 1)` ridge coefficients, with each output's penalty cross-validated."""
        x = torch.cat([features, torch.ones_like(features[:1])]).double()
        target, ticks = target.double(), self.track.layout.ticks
        fits, errors = [], 0
        for member, available_ticks in enumerate(self.windows.available_ticks):
            is_training, is_held_out = (
                available_ticks[self.starts] >= ticks,
                self.fold.to(x.device)[self.starts] == member,
            )
            weighted_x = x[:, is_training] * weights[is_training]
            eigenvalues, eigenvectors = torch.linalg.eigh(
                weighted_x @ x[:, is_training].t() / weights[is_training].sum()
            )
            projected_target = (
                target[:, is_training] @ weighted_x.t() @ eigenvectors / weights[is_training].sum()
            )
            fits.append(
                projected_target
                / (eigenvalues + x.new_tensor(_RIDGE_PENALTIES)[:, None, None])
                @ eigenvectors.t()
            )
            errors += (
                (fits[-1] @ x[:, is_held_out] - target[:, is_held_out]).square()
                * weights[is_held_out]
            ).sum(2)
        best_penalty_index = torch.as_tensor(errors).argmin(0)
        return torch.stack(fits)[
            :, best_penalty_index, torch.arange(len(best_penalty_index), device=x.device)
        ].float()

    def _fit_linear_stepper(self, model: str, is_physical: bool = False) -> Stepper:
        stepper, lags = self._create_stepper(model, is_physical), self.windows.lags
        window_ticks = self.windows.gather_windows(self.starts[None], 1 - lags, stepper.ticks)
        raw_features = stepper.compute_raw_features(window_ticks[:, :lags])[0]
        stepper.register_buffer("feature_centre", raw_features.mean(1, keepdim=True))
        stepper.register_buffer("feature_gain", 1 / compute_column_std(raw_features.t())[:, None])
        current, future = (
            window_ticks[:, lags - 1, : stepper.states],
            window_ticks[:, lags:, 3 : stepper.states],
        )
        # Solve for the residual after kinematics by fixed-point iteration: climb depends on
        # velocity, and each tick on the previous one.
        change = future - current[:, None, 3:]
        for _ in range(stepper.ticks + 1):
            change = change + future - stepper.integrate_kinematics(current, change)[:, :, 3:]
        scale = change[0].square().mean(2, keepdim=True).sqrt().clamp_min(1e-9)
        stepper.register_buffer("change_scale", scale)
        target = (change[0] / scale).flatten(0, 1)
        stepper.linear = Layer(self.members, len(raw_features), len(target), 0.0).to(self.device)
        stepper.hidden = Perceptrons(1, [1], 1).to(self.device)
        if model in ("arx", "network"):
            features = stepper.compute_features(window_ticks[:, :lags])[0]
            # For model=network, down-weight extreme samples: the networks fit those.
            mean_square_feature = features.square().mean(0).double() * (model == "network")
            ridge = self._fit_ridge(features, target, 1 / (1 + mean_square_feature / 2))
            stepper.linear.weight.data, stepper.linear.bias.data = (
                ridge[..., :-1].clone(),
                ridge[..., -1:].clone(),
            )
        return stepper.requires_grad_(False)

    def _compute_loss_weights(self, stepper: Stepper, steps: int) -> Tensor:
        """Return `(ticks ahead, states, 1)` weights that make the dummy's loss about 1 per tick."""
        starts = _subsample_rows(
            self.track.starts(steps * stepper.ticks), _MAX_LOSS_WEIGHT_STARTS
        ).to(self.device)
        window_ticks = self.windows.gather_windows(starts[None], 0, steps * stepper.ticks)[
            0, :, : stepper.states
        ]
        variance = stepper.scale[: stepper.states].square()
        dummy_mse = (window_ticks[1:] - window_ticks[:1]).square().mean(
            2, keepdim=True
        ) + 1e-6 * variance
        pooled = 1 / variance / (dummy_mse / variance).sum(1, keepdim=True)
        # The second term gives weight to slow variables, which contribute little to the pooled
        # error.
        weights = pooled + 0.3 / dummy_mse / stepper.states
        weights[:, 3:6] *= 0.3
        weights[: stepper.ticks - 1] *= 0.3
        return weights

    def _train_networks(self, stepper: Stepper, model: str) -> None:
        settings, is_mlp = self.settings, model == "mlp"
        outputs, inputs = stepper.linear.weight.shape[1:]
        sizes = [inputs, *[settings["width"]] * settings["depth"]]
        stepper.hidden = Perceptrons(self.members, sizes, outputs + stepper.states).to(self.device)
        stepper.is_linear = False
        stepper.linear.requires_grad_(not is_mlp)
        updates = settings["updates"] or int(
            min(_MAX_UPDATES, _MIN_UPDATES + len(self.starts) / _STARTS_PER_UPDATE)
        )
        updates, steps = (updates // 3 + 1, 1) if is_mlp else (updates, self.max_steps)
        windows = self.windows
        if (
            stepper.is_physical
            and (mirrored_ticks := mirror_ticks(windows.ticks, self.track.layout)) is not None
        ):
            windows = replace(windows, mirrored=mirrored_ticks)
            stepper.low, stepper.high = _compute_rollout_bounds(
                torch.cat([windows.ticks, mirrored_ticks]), self.track.layout
            )
        weights = self._compute_loss_weights(stepper, steps)
        module = StepperModule(stepper, windows, weights, updates, settings)
        fit_module(module, settings, self.device, model)
        stepper.requires_grad_(False)

    def _forecast_held_out(self, stepper: Stepper, steps: int, max_count: int) -> RolloutResult:
        """Forecast each start with the member whose training excluded it."""
        start_pools = [
            _subsample_rows(
                self.starts[self.fold.to(self.device)[self.starts] == member],
                max_count // self.members,
            )
            for member in range(self.members)
        ]
        starts = torch.nn.utils.rnn.pad_sequence(start_pools, True, int(self.starts[0]))
        lags, tick_count, state_count = self.windows.lags, steps * stepper.ticks, stepper.states
        window_ticks = self.windows.gather_windows(starts, 1 - lags, tick_count)
        controls = window_ticks[:, lags : -stepper.ticks, state_count:]
        predicted, log_error_scale = stepper.roll(
            window_ticks[:, :lags], controls, False, stepper.ticks
        )

        def concatenate_members(values: Tensor) -> Tensor:
            unpadded = [
                part[..., : len(pool)] for part, pool in zip(values, start_pools, strict=True)
            ]
            return torch.cat(unpadded, 2).permute(2, 0, 1).cpu()

        scored_state = torch.cat(
            [concatenate_members(predicted)[..., :3], concatenate_members(predicted)[..., 6:]], 2
        )
        return RolloutResult(
            self.track,
            torch.cat(start_pools).cpu(),
            scored_state,
            concatenate_members(compute_raw_widths(log_error_scale, stepper.ticks)),
        )

    def _compute_held_out_error(self, stepper: Stepper, steps: int) -> float:
        return self._forecast_held_out(
            stepper, steps, _MAX_SELECTION_STARTS
        ).compute_relative_error()

    def _fit_network_stepper(self) -> Stepper:
        # Kinematics increases the error if the logged velocity or acceleration is delayed or
        # synthetic.
        candidates = [
            self._fit_linear_stepper("network", is_physical) for is_physical in (True, False)
        ]
        errors = [
            self._compute_held_out_error(candidate, min(2, self.max_steps))
            for candidate in candidates
        ]
        stepper = candidates[broadcast_from_rank_zero(errors[0] > errors[1], self.settings)]
        ridge = [parameter.clone() for parameter in stepper.linear.parameters()]
        self._train_networks(stepper, "network")
        # Shrink towards the ridge solution by cross-validation, since a short log overfits.
        outputs = len(ridge[0][0])
        output_layer = stepper.hidden.last
        parameters = [
            *stepper.linear.parameters(),
            *(tensor[:, :outputs] for tensor in output_layer.parameters()),
        ]
        trained = [parameter.clone() for parameter in parameters]
        untrained = ridge + [torch.zeros_like(parameter) for parameter in parameters[2:]]

        def apply_and_score(fraction: float) -> float:
            for parameter, initial, final in zip(parameters, untrained, trained, strict=True):
                parameter.copy_(torch.lerp(initial, final, fraction))
            return self._compute_held_out_error(stepper, 1) * self._compute_held_out_error(
                stepper, self.max_steps
            )

        apply_and_score(min((1.0, 0.7, 0.4, 0.0), key=lambda s: apply_and_score(s) * (1 - 0.1 * s)))
        return stepper

    def fit(self, model: str) -> tuple[Dynamics, RolloutResult]:
        """Return the fitted `model` and its forecasts of the held-out folds."""
        torch.manual_seed(self.settings["seed"])
        layout = self.track.layout
        stepper = (
            self._fit_network_stepper() if model == "network" else self._fit_linear_stepper(model)
        )
        if model == "mlp":
            self._train_networks(stepper, model)
        median_steps = (
            int(self.track.ticks_after[self.starts.cpu()].float().quantile(0.5)) // layout.ticks
        )
        rollout = self._forecast_held_out(
            stepper,
            max(1, min(median_steps, count_steps(_CALIBRATION_HORIZON_S, layout))),
            _MAX_CALIBRATION_STARTS,
        )
        widths = rollout.calibrate_intervals(_INTERVAL_COVERAGE)
        if model == "mlp":
            for parameter in stepper.parameters():
                parameter.data = parameter.data[:1].clone()
        ticks = self.windows.ticks
        standardised = (ticks.t() - stepper.centre) / stepper.scale
        eigenvalues, eigenvectors = torch.linalg.eigh(standardised @ standardised.t() / len(ticks))
        whitening = (
            (eigenvectors * (eigenvalues.clamp_min(0) + _WHITENING_RIDGE).rsqrt()).t().contiguous()
        )
        low, high = ticks.aminmax(dim=0)
        margin = _ENVELOPE_MARGIN_FRACTION * (high - low) + 1e-6
        dynamics = Dynamics(
            history=layout.history,
            stepper=stepper,
            widths=widths[..., None].to(self.device),
            growth=rollout.compute_max_interval_growth()[:, None].to(self.device),
            whitening=whitening,
            farthest=_ENVELOPE_DISTANCE_FACTOR
            * float((whitening @ standardised).square().sum(0).max()),
            lowest=(low - margin)[:, None],
            highest=(high + margin)[:, None],
        )
        return dynamics.eval(), rollout
