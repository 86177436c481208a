"""The middle of an exposure in UTC: a header's timestamps and durations, reconciled."""

from datetime import datetime, timedelta
from typing import NamedTuple

from skyvigil.io.timestamps import DAY_S
from skyvigil.neo.data.headers import Header
from skyvigil.neo.data.times.exposure import (
    MAX_PLAUSIBLE_EXPOSURE_S,
    TOLERANCE_S,
    Exposure,
    read_exposure,
)
from skyvigil.neo.data.times.time_cards import (
    BOUND_END_KEYS,
    BOUND_START_KEYS,
    Phase,
    TimeCard,
    read_time_cards,
)
from skyvigil.neo.data.times.time_scales import MJD_ZERO

__all__ = [
    "DAY_S",
    "MJD_ZERO",
    "MidExposure",
    "convert_to_datetime",
    "read_mid_exposure",
    "reconcile_cards",
]

# Cameras often stamp the end after the readout. By the standard DATE-END does not include it, so
# that card is allowed less than one such as UTCEND, which is 47 s late at CFHT.
_MAX_BOUND_READOUT_S, _MAX_READOUT_S = 30.0, 180.0
# Where no card declares a stack or dead time, pauses may still add this fraction of the exposure.
_MAX_PAUSE_FRACTION = 0.5
# Where one does, cloud may leave a tenth of the time exposed, and readouts add to short exposures.
_MAX_GAP_FRACTION, _MAX_GAP_OVERHEAD_S = 9.0, 300.0


class MidExposure(NamedTuple):
    mjd: float  # UTC
    source: str  # the cards that gave it
    warning: str = ""  # why it must not be submitted; names the cards
    uses_duration: bool = False  # whether it is half of `Exposure.duration` from one timestamp


def convert_to_datetime(mjd: float, step: timedelta = timedelta(milliseconds=1)) -> datetime:
    """An MJD as a date and time, rounded to `step` before any carry into minutes."""
    return MJD_ZERO + round(timedelta(days=mjd) / step) * step


def _describe_card(card: TimeCard) -> str:
    time = convert_to_datetime(card.mjd, timedelta(seconds=1))
    return f"{card.source} ({card.phase.name.lower()}, {time:%Y-%m-%d %H:%M:%S} UTC)"


def _select_references(cards: list[TimeCard]) -> dict[Phase, TimeCard]:
    """The card that stands for each phase. An unmarked one does only if it is needed."""
    references = {card.phase: card for card in reversed(cards) if card.is_marked}
    unmarked = next((card for card in cards if not card.is_marked), None)
    if unmarked and references.keys() <= {Phase.END}:
        references[unmarked.phase] = unmarked
    return references


def _is_middle_confirmed(cards: list[TimeCard]) -> bool:
    """Whether there is a card for each phase, and the middle is the mean of the other two."""
    start, middle, end = (next((c for c in cards if c.phase is phase), None) for phase in Phase)
    if not (start and middle and end):
        return False
    return abs((start.mjd + end.mjd) / 2 - middle.mjd) * DAY_S <= TOLERANCE_S


def _get_readout_allowance_s(end: TimeCard) -> float:
    return _MAX_BOUND_READOUT_S if end.key in BOUND_END_KEYS else _MAX_READOUT_S


def _get_span_range_s(exposure: Exposure) -> tuple[float, float]:
    """The minimum and maximum time from start to end that the exposure cards allow."""
    if exposure.duration is None or not exposure.duration.seconds:
        return 0.0, MAX_PLAUSIBLE_EXPOSURE_S
    duration_s = exposure.duration.seconds
    pause_s = _MAX_PAUSE_FRACTION * duration_s
    if exposure.has_gaps:
        pause_s = _MAX_GAP_FRACTION * duration_s + _MAX_GAP_OVERHEAD_S
    return (exposure.alternative or exposure.duration).seconds, duration_s + pause_s


def _spans_exposure(start: TimeCard, end: TimeCard, exposure: Exposure) -> bool:
    """Whether the mean of two cards is the middle, so that no duration is needed."""
    min_s, max_s = _get_span_range_s(exposure)
    span_s = (end.mjd - start.mjd) * DAY_S
    if not min_s - TOLERANCE_S <= span_s <= max_s + TOLERANCE_S:
        return False
    is_bounded = end.key in BOUND_END_KEYS and (exposure.has_gaps or start.key in BOUND_START_KEYS)
    return is_bounded or not min_s or span_s > min_s + _get_readout_allowance_s(end)


def _estimate_middle(references: dict[Phase, TimeCard], exposure: Exposure) -> MidExposure:
    start, middle, end = (references.get(phase) for phase in Phase)
    if middle:
        return MidExposure(middle.mjd, f"{middle.source} (middle)", middle.warning)
    if start and end and _spans_exposure(start, end, exposure):
        source = f"{start.source} (start), {end.source} (end)"
        return MidExposure((start.mjd + end.mjd) / 2, source, start.warning or end.warning)
    card = start or references[Phase.END]
    phase_name = card.phase.name.lower()
    source = f"{card.source} ({phase_name})"
    if exposure.duration is None:
        warning = f"there is no EXPTIME, so mjd is the {phase_name} of the exposure"
        return MidExposure(card.mjd, source, warning)
    seconds, duration_source = exposure.duration
    mjd = card.mjd + (Phase.MIDDLE.value - card.phase.value) * seconds / DAY_S
    source += f", {duration_source} ({seconds:g} s)"
    return MidExposure(mjd, source, card.warning or exposure.warning, uses_duration=True)


def _is_consistent(
    reference: TimeCard, card: TimeCard, phase: Phase, span_range_s: tuple[float, float]
) -> bool:
    """Whether `card`, taken to mark `phase`, fits `reference` and the exposure's length."""
    fraction = phase.value - reference.phase.value
    low_s, high_s = sorted(fraction * span_s for span_s in span_range_s)
    if phase is Phase.END:
        high_s += _get_readout_allowance_s(card)
    if reference.phase is Phase.END:
        low_s -= _get_readout_allowance_s(reference)
    tolerance_s = TOLERANCE_S + max(card.resolution_s, reference.resolution_s)
    return low_s - tolerance_s <= (card.mjd - reference.mjd) * DAY_S <= high_s + tolerance_s


def _find_contradiction(
    cards: list[TimeCard], references: dict[Phase, TimeCard], exposure: Exposure
) -> str:
    """Describe the first card that does not fit the reference cards; empty if all fit."""
    span_range_s = _get_span_range_s(exposure)
    # Software writes an unmarked card such as JD for the start or for the middle.
    unmarked_phases = [Phase.START, Phase.MIDDLE]
    if Phase.END in references and len(references) > 1:
        unmarked_phases.append(Phase.END)
    for reference in sorted(references.values(), key=cards.index):
        for card in cards:
            is_fixed = card.is_marked or card in references.values()
            phases = [card.phase] if is_fixed else unmarked_phases
            # Beside a start, the pause allowance would let an unmarked card be anywhere.
            range_s = span_range_s
            if not is_fixed and references.keys() == {Phase.START} and exposure.duration:
                range_s = (exposure.duration.seconds,) * 2
            if not any(_is_consistent(reference, card, phase, range_s) for phase in phases):
                text = f"{_describe_card(reference)} contradicts {_describe_card(card)}"
                if exposure.duration and card.phase is not reference.phase:
                    text += f" and {exposure.duration.source} ({exposure.duration.seconds:g} s)"
                return text
    return ""


def reconcile_cards(cards: list[TimeCard], exposure: Exposure) -> MidExposure:
    """Estimate the middle from the cards of highest precedence, and check the others against it.

    A card for the middle comes first, then a start with an end, then one of them with the duration.
    """
    references = _select_references(cards)
    if _is_middle_confirmed(cards):
        # SharpCap's live stacks have pauses, and no card that counts their subframes.
        exposure = exposure._replace(has_gaps=True)
    estimate = _estimate_middle(references, exposure)
    contradiction = _find_contradiction(cards, references, exposure)
    return estimate._replace(warning=contradiction or estimate.warning)


def read_mid_exposure(header: Header) -> MidExposure:
    """The middle of the exposure by `header` alone. `UserError` if it has no usable timestamp."""
    return reconcile_cards(read_time_cards(header), read_exposure(header))
