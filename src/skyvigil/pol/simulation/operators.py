"""What a simulated operator means to do: a plan of burns, and the nodes that follow from it."""

import math
import random
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from skyvigil.pol.nodes import AD, CK, EK, EW, HK, ID, IK, NK, NS, SS, STEPS_PER_DAY

# Rows of `Plan.commands`. At each step, east-west thrust changes the drift rate by
#   GAIN * ((slot + OFFSET - longitude) * URGENCY - drift) - CANCEL * acceleration + KICK,
# and the slot follows the satellite while it is FREE. North-south thrust changes the inclination by
#   NS_GAIN * (target - inclination) - NS_CANCEL * its secular rate.
# CANCEL and NS_CANCEL are in days. IMPULSE and NS_IMPULSE flag chemical burns.
GAIN, OFFSET, URGENCY, CANCEL, KICK, FREE, IMPULSE, NS_GAIN, NS_CANCEL, NS_IMPULSE = range(10)
# North-south keeping has ended once this long, and two cycles, pass with no burn. Many operators
# pause for an eclipse season, which is shorter.
_SILENCE_DAYS = 65
# Burns that follow each other sooner than this are one change of drift.
_APART_DAYS = 2.5
_LONGEST_NS_CYCLE_DAYS = 190


@dataclass
class Plan:
    commands: NDArray[np.float32]  # (10, T)
    nodes: list[tuple[int, int, int, int]] = field(default_factory=list)
    """Step, direction, kind and mode."""
    drift_deg_per_day: float = 0.0
    since_days: float = 0.0  # from the last east-west burn to the start
    cycle_days: float = 0.0
    tilt_days: float = 0.0  # days of secular drift from the inclination's target to its start
    ns_cycle_days: float = 0.0
    keeps_inclination: bool = False
    is_electric: bool = False


def _steps(days: float) -> int:
    return round(days * STEPS_PER_DAY)


class Operator:
    """Draws one satellite's habits and story. `changes` is the chance that the story has events."""

    def __init__(self, commands: NDArray[np.float32], seed: int, changes: float) -> None:
        self.random, self.noise = random.Random(seed), np.random.default_rng(seed)
        self.plan, self.commands, self.end = Plan(commands), commands, commands.shape[1]
        self.changes, self.between = changes, self.random.uniform
        self.ew_mode, self.ns_mode = self.random.choices(
            [(CK, CK), (EK, EK), (CK, EK), (HK, EK), (HK, HK)], [60, 25, 9, 2, 4]
        )[0]
        self.plan.is_electric = self.ns_mode != CK
        self.cycle_days = self._cycle_days(self.ew_mode, [7, 14, 14, 14, 21, 28], 4, 115)
        self.electric_share = self.between(0.35, 0.7)
        self.unkept: list[tuple[int, int]] = []

    def chance(self, chance: float) -> bool:
        return self.random.random() < chance

    def spread(self, low: float, high: float) -> float:
        return math.exp(self.between(math.log(low), math.log(high)))

    def sign(self) -> int:
        return self.random.choice((-1, 1))

    def _cycle_days(self, mode: int, usual: list[int], shortest: float, longest: float) -> float:
        if mode == HK:
            return self.between(14, 35)
        return self.random.choice(usual) if self.chance(0.5) else self.spread(shortest, longest)

    def _schedule(self, start: int, stop: int, cycle_days: float) -> NDArray[np.int64]:
        """Burns from `start`, and one past `stop`."""
        count = int(max(0, stop - start) / _steps(cycle_days) * 2.6) + 2
        jitter = self.random.choice((0.0, 0.03, 0.1, 0.2, 0.35))
        gaps = cycle_days * (1 + jitter * self.noise.standard_normal(count)).clip(0.4, 1.7)
        steps = start + np.concatenate([[0], (gaps * STEPS_PER_DAY).cumsum()]).astype(np.int64)
        return steps[: np.searchsorted(steps, stop) + 1]

    def _firings(self, start: int, stop: int) -> tuple[NDArray[np.int64], float]:
        """The steps of electric thrust, and the days of work that each must do."""
        every, days_on = self.random.choice((6, 6, 12)), self.random.choice((5, 6, 7, 7))
        steps = np.arange(start, stop, every)
        steps = steps[(steps - start) // STEPS_PER_DAY % 7 < days_on]
        return steps, every / STEPS_PER_DAY * 7 / days_on

    def _keep_longitude(self, start: int, stop: int) -> int:
        """Returns the step of the last burn."""
        commands, last = self.commands, start
        stop = min(stop, self.end)
        share = {CK: 0.0, EK: 1.0, HK: self.electric_share}[self.ew_mode]
        slot = np.zeros(self.end, np.float32)
        if self.chance(0.3):
            turn = np.arange(self.end) / self.spread(80, 600) + self.between(0, 7)
            slot += self.spread(0.01, 0.15) * (
                np.sin(turn) - np.sin(turn[min(start, self.end - 1)])
            )
        if self.chance(0.15):
            # A move within the slot's neighbourhood is no node.
            slot[self.random.randrange(self.end) :] += self.sign() * self.spread(0.04, 0.4)
        if share:
            steps, days = self._firings(start + 2, stop)
            commands[CANCEL, steps] = share * days
            commands[KICK, steps] = self.noise.normal(0, self.spread(3e-4, 2e-3), len(steps))
            if self.ew_mode == EK:
                commands[GAIN, steps] = self.between(0.08, 0.4)
                commands[URGENCY, steps] = 1 / self.between(4, 15)
                commands[OFFSET, steps] = slot[steps]
                return int(steps[-1]) if len(steps) else start
        first = start + _steps(self.spread(0.7, min(8.0, self.cycle_days)))
        if not start:
            self.plan.since_days = self.between(0, self.cycle_days)
            self.plan.cycle_days = self.cycle_days
            first = _steps(self.cycle_days - self.plan.since_days) + 1
        steps = self._schedule(first, stop, self.cycle_days)
        steps, gap_days = steps[:-1], np.diff(steps) / STEPS_PER_DAY
        # The control law aims to be back at this edge of the deadband for the next burn.
        sloppiness_deg = self.spread(0.004, 0.03) * (1 + self.cycle_days / 30)
        commands[GAIN, steps], commands[IMPULSE, steps] = 1, 1
        commands[URGENCY, steps] = 1 / gap_days
        commands[CANCEL, steps] = (1 - share) * gap_days * self.noise.normal(0.5, 0.03, len(steps))
        commands[OFFSET, steps] = slot[steps] + self.noise.normal(0, sloppiness_deg, len(steps))
        if self.chance(0.35):
            # Half an orbit earlier, a second burn steers the eccentricity.
            paired = steps[steps > start + 12] - 6
            commands[KICK, paired] += self.noise.normal(0, self.spread(0.003, 0.02), len(paired))
            commands[IMPULSE, paired] = 1
        return int(steps[-1]) if len(steps) else last

    def _thrust(self, start: int, size_deg_per_day: float, electric: bool) -> NDArray[np.int64]:
        """The steps of one change of drift rate: burns in close succession, or a long ramp."""
        if electric or (size_deg_per_day > 1 and self.chance(0.12)):
            days = min(40.0, max(4.0, size_deg_per_day / self.spread(0.04, 0.5)))
            return np.arange(start, start + _steps(days), 3 if electric else 6)
        burns = self.random.choice((1, 1, 1, 2, 2, 2, 3, 4, 6))
        gaps = self.noise.choice([6, 6, 6, 12, 12, 12, 18, 22], burns)
        return np.asarray(start + gaps.cumsum() - gaps[0])

    def _change_drift(self, start: int, change: float, kind: int) -> int:
        """Returns the step at which the change is complete."""
        electric = self.ew_mode == EK and self.chance(0.8)
        steps = self._thrust(start, abs(change), electric)
        inside = steps[steps < self.end]
        shares = self.noise.dirichlet(np.full(len(steps), 30.0 if electric else 4.0))
        self.commands[KICK, inside] += change * shares[: len(inside)]
        self.commands[IMPULSE, inside] = not electric
        self.plan.nodes.append((start, EW, kind, NK))
        return int(steps[-1])

    def _stop(self, start: int, drift: float) -> int:
        """Brake to a halt, in one stage or several. Returns the step of arrival."""
        while abs(drift) > 0.3 and self.chance(0.35):
            change = -drift * self.between(0.4, 1 - 0.1 / abs(drift))
            if self.chance(0.2):
                change = -drift - math.copysign(self.spread(0.1, 0.5), drift)
            start = self._change_drift(start, change, AD) + _steps(self.spread(_APART_DAYS, 12))
            drift += change
        electric = self.ew_mode == EK and self.chance(0.8)
        steps = self._thrust(start, abs(drift), electric)
        inside = steps < self.end
        self.commands[GAIN, steps[inside]] = 1 / np.arange(len(steps), 0, -1)[inside]
        self.commands[IMPULSE, steps[inside]] = not electric
        if inside[-1] and self.chance(0.5):
            self.commands[KICK, steps[-1]] = self.sign() * self.spread(0.005, 0.06)
        if steps[-1] - start > _steps(2):
            self.plan.nodes.append((start, EW, AD, NK))
        self.plan.nodes.append((int(steps[-1]), EW, IK, self.ew_mode))
        return int(steps[-1])

    def _drift(self, now: int, drift: float, days: float) -> tuple[int, float]:
        """Drift for about `days`, with adjustments. Returns the step and the rate at the end."""
        stop, per_day = now + _steps(days), self.random.choice((1 / 120, 1 / 60, 1 / 20))
        now -= _steps(2) * (now == 0)
        while (now := now + _steps(_APART_DAYS + self.random.expovariate(per_day))) < stop - _steps(
            _APART_DAYS
        ):
            if now >= self.end:
                break
            if self.chance(0.25):
                self.commands[KICK, now] += self.sign() * self.spread(0.005, 0.045)
                self.commands[IMPULSE, now] = 1
                continue
            change = self.sign() * self.spread(0.11, max(self.between(0.3, 4), 2.2 * abs(drift)))
            if abs(drift + change) > 10 or abs(drift + change) < 0.08:
                change = -change
            now, drift = self._change_drift(now, change, AD), drift + change
            stop = max(stop, now + _steps(_APART_DAYS))
        return stop, drift

    def _depart(self, now: int, drift: float, stages: int) -> tuple[int, float]:
        shares = self.noise.dirichlet(np.full(stages, 2.0))
        for stage, share in enumerate(shares):
            start = now + _steps(self.spread(_APART_DAYS, 12)) * (stage > 0)
            change = math.copysign(max(0.12 * (stages > 1), abs(drift * share)), drift)
            now = self._change_drift(start, change, AD if stage else ID)
        return now, drift

    def _shift(self, start: int) -> int:
        """A quick move of under half a degree, which is no node. Returns the step of its end."""
        days, degrees = self.spread(2, 14), self.sign() * self.spread(0.08, 0.45)
        stop = min(start + _steps(days), self.end)
        self.commands[FREE, start:stop] = 1
        self.commands[KICK, start] += degrees / days
        self.commands[GAIN, stop : stop + 1] = 1
        self.commands[IMPULSE, start : stop + 1 : max(1, stop - start)] = 1
        return stop

    def _east_west(self) -> None:
        plan, eventful = self.plan, self.chance(self.changes)
        arrival = 0
        if self.chance(0.28):
            plan.nodes.append((0, EW, SS, NK))
            drift = self.sign() * self.spread(0.12, 8)
            if not eventful:
                # Libration about a stable point, or a graveyard orbit.
                drift = self.random.choice((drift, self.between(-0.3, 0.3), -self.spread(2, 18)))
            plan.drift_deg_per_day, arrival = drift, self.end
            if eventful:
                days = self.spread(1, 30) + self.between(0, self.end / 8) * self.chance(0.75)
                arrival = self._stop(*self._drift(0, drift, days))
            self.commands[FREE, :arrival] = 1
            self.unkept.append((0, arrival))
            eventful = self.chance(0.4)
        else:
            plan.nodes.append((0, EW, SS, self.ew_mode))
        while arrival < self.end:
            latest = arrival + max(self.end, _steps(60)) if arrival else self.end
            leave = self.random.randint(arrival + _steps(15 if arrival else 1), latest)
            leave = leave if eventful else self.end
            last_burn = self._keep_longitude(arrival, leave)
            if leave >= self.end:
                break
            fate = self.random.choices(("relocate", "graveyard", "abandon"), (68, 26, 6))[0]
            if self.chance(0.12):
                arrival = self._shift(leave)
                eventful = self.chance(0.5)
                continue
            if fate == "abandon":
                if self.end - last_burn < _steps(70 + 2 * self.cycle_days) or not last_burn:
                    self._keep_longitude(max(leave, last_burn + _steps(3)), self.end)
                    break
                plan.nodes.append((last_burn, EW, ID, NK))
                leave, arrival = last_burn + 1, self.end
            elif fate == "graveyard":
                self._depart(leave, -self.between(2, 7), self.random.choice((1, 1, 2, 3, 4)))
                arrival = self.end
            else:
                drift = self.sign() * self.spread(0.07, 5)
                stages = 2 if abs(drift) > 0.4 and self.chance(0.25) else 1
                now, drift = self._depart(leave, drift, stages)
                # A relocation covers at least a degree.
                days = max(self.spread(2.5, 120), 1.0 / abs(drift))
                arrival = self._stop(*self._drift(now, drift, days))
            self.commands[FREE, leave:arrival] = 1
            self.unkept.append((leave, arrival))
            eventful = self.chance(0.3)

    def _ns_stretches(self) -> list[tuple[int, int]]:
        """When the operator means to keep the inclination."""
        end, moment = self.end, self.random.randrange(self.end)
        stretches = [(0, end)]
        if self.chance(self.changes * 0.6):
            pause = moment + _steps(self.spread(25, 150))
            stories = [[(0, moment)], [(moment, end)], [(0, moment), (pause, end)]]
            stretches = self.random.choices(stories, (55, 20, 25))[0]
        for leave, arrival in self.unkept:
            if arrival >= end or self.chance(0.65):
                resume = arrival + _steps(self.spread(1, 25))
                stretches = [
                    piece
                    for a, b in stretches
                    for piece in ((a, min(b, leave)), (max(a, resume), b))
                ]
        return [(a, min(b, end)) for a, b in stretches if a < min(b, end)]

    def _north_south(self) -> None:
        plan, commands, mode = self.plan, self.commands, self.ns_mode
        stretches = self._ns_stretches() if self.chance(0.68) else []
        longest = _LONGEST_NS_CYCLE_DAYS if self.chance(0.25) else 60
        cycle = 0.0 if mode == EK else self._cycle_days(mode, [7, 14, 14, 14, 21, 28], 5, longest)
        share = {CK: 0.0, EK: 1.0, HK: self.electric_share}[mode]
        gain = self.random.choice((0.1, 0.3, 0.6, 1.0))
        burns = np.zeros(self.end, bool)
        for start, stop in stretches:
            if share:
                steps, days = self._firings(start, stop)
                # Operators steer the vector slowly about, and seasons change their thrust.
                swing = np.sin(steps / self.spread(40, 700) + self.between(0, 7))
                effort = self.noise.normal(1, 0.1, len(steps)) + self.between(0, 0.45) * swing
                commands[NS_CANCEL, steps] = share * days * effort
                commands[NS_GAIN, steps] = self.spread(0.001, 0.02) * (mode == EK)
                burns[steps] = True
            if cycle:
                since = 0.0 if start else self.between(0, cycle)
                plan.tilt_days += since * (1 - share)
                first = start or _steps(cycle - since) + 1
                steps = self._schedule(first, stop, cycle)[:-1]
                steps = steps[steps < stop]
                commands[NS_GAIN, steps], commands[NS_IMPULSE, steps] = gain, 1
                effort = self.noise.normal(1, 0.08, len(steps)) - gain
                commands[NS_CANCEL, steps] = (1 - share) * cycle * effort
                burns[steps] = True
        plan.keeps_inclination, plan.ns_cycle_days = bool(stretches), cycle * (1 - share)
        if stretches and stretches[0][0]:
            # Launched on the far side, a satellite waits for nature to bring it to the equator.
            wait_days = stretches[0][0] / STEPS_PER_DAY
            plan.tilt_days = plan.ns_cycle_days + self.between(0, 40) - wait_days * self.chance(0.7)
        if not stretches and self.chance(0.15):
            # One large correction in years is no keeping.
            step = self.random.randrange(self.end)
            sizes = self.sign() * self.spread(8, 120), self.between(240, 800)
            commands[NS_CANCEL, step] = self.random.choice(sizes)
            commands[NS_IMPULSE, step] = 1
        self._label_north_south(np.flatnonzero(burns), cycle if mode == CK else 0.0, stretches)

    def _label_north_south(
        self, burns: NDArray[np.int64], cycle_days: float, stretches: list[tuple[int, int]]
    ) -> None:
        """Keeping runs from a first burn to a last, which is all that a history can show."""
        silence = _steps(max(_SILENCE_DAYS, 2 * cycle_days))
        first = NK
        nodes = []
        runs = np.split(burns, np.flatnonzero(np.diff(burns) > silence) + 1) if len(burns) else []
        for run in runs:
            begins = run[0] > silence
            ends = self.end - run[-1] > silence
            if begins and ends and len(run) == 1:
                continue
            if begins:
                nodes.append((int(run[0]), NS, IK, self.ns_mode))
            else:
                first = self.ns_mode
            if ends:
                nodes.append((max(1, int(run[-1])), NS, ID, NK))
        if not runs and stretches == [(0, self.end)] and self.end < _steps(_SILENCE_DAYS):
            first = self.ns_mode
        self.plan.nodes += [(0, NS, SS, first), *nodes]

    def draw(self) -> Plan:
        self._east_west()
        self._north_south()
        self.plan.nodes = sorted(node for node in self.plan.nodes if node[0] < self.end)
        return self.plan
