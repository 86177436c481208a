"""A header's projection and distortion cards, reduced to one convention that wcslib evaluates."""

import math
import re

from skyvigil.io.errors import UserError
from skyvigil.neo.data.headers import Header

Cards = dict[str, float | str]

_SIP_KEY = re.compile(r"[AB]_(ORDER|\d\d?_\d\d?)")
# Solvers fit orders up to 9; astropy allocates the square of the order.
_MAX_SIP_ORDER = 20
# For TAN the standard defines PVi_0 to PVi_4, on the longitude axis only. TPV has 40 on each.
_MAX_STANDARD_PV_INDEX, _MAX_TPV_INDEX = 4, 39
_WAT_CARD_LENGTH = 68
# IRAF's surface: function type, x order, y order, cross-term code, four limits, coefficients.
_SURFACE_PREAMBLE_LENGTH = 8
_MAX_SURFACE_DEGREE = 9  # wcslib's limit


def _read_sip_cards(header: Header) -> Cards:
    cards = {
        key: value
        for key in header.cards
        if _SIP_KEY.fullmatch(key) and (value := header.get_number(key)) is not None
    }
    if not any(value for key, value in cards.items() if not key.endswith("ORDER")):
        return {}
    orders = {key: int(cards.get(key, -1)) for key in ("A_ORDER", "B_ORDER")}
    if not all(0 <= order <= _MAX_SIP_ORDER for order in orders.values()):
        raise UserError("its SIP distortion has no valid A_ORDER and B_ORDER")
    # astropy ignores all of SIP below order 2.
    return {**cards, **{key: max(order, 2) for key, order in orders.items()}}


def _read_pv_terms(header: Header, axis: int) -> dict[int, float]:
    """The axis's PV values by index. If all are zero they are placeholders."""
    prefix = f"PV{axis}_"
    terms = {
        int(key[4:]): value
        for key in header.cards
        if key[:4] == prefix
        and key[4:].isdecimal()
        and (value := header.get_number(key)) is not None
    }
    return terms if any(terms.values()) else {}


def _join_wat_cards(header: Header, axis: int) -> str:
    """IRAF's attribute string. It is cut anywhere, and FITS drops a value's trailing spaces."""
    keys = sorted(key for key in header.cards if re.fullmatch(rf"WAT{axis}_\d{{3}}", key))
    pieces = (str(header.cards[key].value) if header.get_text(key) else "" for key in keys)
    return "".join(piece.ljust(_WAT_CARD_LENGTH) for piece in pieces)


def _parse_number(text: str) -> float:
    value = float(text.upper().replace("D", "E"))
    if not math.isfinite(value):
        raise ValueError(f"{text} is not finite")
    return value


def _read_zpn_terms(header: Header, latitude_axis: int) -> dict[int, float]:
    """ZPN's coefficients in the forms that preceded PV: PROJPn cards, or IRAF's attributes."""
    attributes = _join_wat_cards(header, 1) + _join_wat_cards(header, 2)
    terms = {int(n): _parse_number(v) for n, v in re.findall(r"projp(\d) ?= ?(\S+)", attributes)}
    cards = {index: value for index in range(10) if (value := header.get_number(f"PROJP{index}"))}
    return _read_pv_terms(header, latitude_axis) or terms or cards


def _list_surface_powers(x_order: int, y_order: int, cross_terms: int) -> list[tuple[int, int]]:
    """The powers of an IRAF surface's terms. `cross_terms` is 0 for none, 1 all, 2 half."""
    return [
        (m, n)
        for n in range(y_order)
        for m in range(x_order)
        if (m * n == 0, True, m + n < max(x_order, y_order))[cross_terms]
    ]


def _convert_surface(attributes: str, name: str, axis: int) -> Cards:
    """The WAT cards for one axis's correction surface, validated and written anew for wcslib."""
    parts = re.search(rf'{name} ?= ?"([^"]*)"', attributes)
    values = [_parse_number(word) for word in parts[1].split()] if parts else []
    kind, x_order, y_order, cross_terms = map(int, (values + [0.0] * 4)[:4])
    is_valid = kind in (1, 2, 3) and cross_terms in (0, 1, 2)
    is_valid &= all(0 < order <= _MAX_SURFACE_DEGREE + 1 for order in (x_order, y_order))
    powers = _list_surface_powers(x_order, y_order, cross_terms) if is_valid else []
    if not powers or len(values) != _SURFACE_PREAMBLE_LENGTH + len(powers):
        raise UserError(f"its WAT{axis} cards hold no complete {name} surface")
    if max(map(sum, powers)) > _MAX_SURFACE_DEGREE:
        raise UserError(f"its {name} surface is above degree {_MAX_SURFACE_DEGREE}")
    text = f'wtype=tnx {name} = "{" ".join(map(repr, values))} "'
    starts = range(0, len(text), _WAT_CARD_LENGTH)
    return {
        f"WAT{axis}_{index:03}": text[start : start + _WAT_CARD_LENGTH]
        for index, start in enumerate(starts, 1)
    }


def _read_iraf_cards(header: Header, projection: str, longitude_axis: int) -> Cards:
    if longitude_axis != 1:
        raise UserError(f"its {projection} distortion has the latitude as the first axis")
    surfaces = enumerate(("lngcor", "latcor"), 1)
    return {
        key: value
        for axis, name in surfaces
        for key, value in _convert_surface(_join_wat_cards(header, axis), name, axis).items()
    }


def _read_tpd_cards(header: Header) -> Cards:
    """The distortion functions that wcslib writes. HST's lookup tables, under a pixel, are left."""
    keys = ("CPDIS1", "CPDIS2", "CQDIS1", "CQDIS2")
    names = {
        key: name for key in keys if (name := header.get_text(key)).upper() not in ("", "LOOKUP")
    }
    if not names:
        return {}
    records = tuple(f"D{key[1]}{key[-1]}." for key in names)
    return names | {
        key: value
        for key in header.cards
        if key.startswith(records) and (value := header.get_number(key)) is not None
    }


def _is_tpv(longitude_terms: dict[int, float], latitude_terms: dict[int, float]) -> bool:
    """Whether the PV terms of a TAN header are SCAMP's polynomial."""
    # In the standard's reading PV1_1 is a native longitude, which no one sets near 1 degree.
    is_scale = abs(longitude_terms.get(1, 0) - 1) < 0.5
    last_index = max(longitude_terms, default=0)
    return bool(latitude_terms) or is_scale or last_index > _MAX_STANDARD_PV_INDEX


def read_projection(header: Header, longitude_axis: int) -> tuple[str, Cards]:
    """The projection code for CTYPE, such as `TAN-SIP`, and the cards that go with it.

    A header that has both SIP and TPV terms describes one distortion twice, or has a stale one.
    The convention that CTYPE names is used. If it names neither, higher-order TPV terms are.
    """
    latitude_axis = 3 - longitude_axis
    code = header.get_text("CTYPE1").upper()[5:]
    projection, _, suffix = code.partition("-")
    if code != header.get_text("CTYPE2").upper()[5:] or suffix not in ("", "SIP"):
        raise UserError(f"its projection, '{header.get_text('CTYPE1')}', is not supported")
    terms = {axis: _read_pv_terms(header, axis) for axis in (1, 2)}
    # Drizzling removes the distortion, and leaves its coefficients in the header.
    is_drizzled = "NDRIZIM" in header.cards or header.get_text("DRIZCORR").upper() == "COMPLETE"
    ignores_sip = projection in ("TNX", "ZPX") or (is_drizzled and not suffix)
    cards = {} if ignores_sip else _read_sip_cards(header)
    has_sip = bool(cards)
    if projection in ("ZPN", "ZPX"):
        terms[latitude_axis] = _read_zpn_terms(header, latitude_axis)
    if projection in ("TNX", "ZPX"):
        cards = _read_iraf_cards(header, projection, longitude_axis)
        terms = {latitude_axis: terms[latitude_axis] if projection == "ZPX" else {}}
    elif projection == "TPV" or (
        projection == "TAN" and _is_tpv(terms[longitude_axis], terms[latitude_axis])
    ):
        last_index = max([*terms[1], *terms[2]], default=0)
        if last_index > _MAX_TPV_INDEX:
            raise UserError(f"its TPV distortion has terms above PV2_{_MAX_TPV_INDEX}")
        prefers_sip = suffix or (projection == "TAN" and last_index <= _MAX_STANDARD_PV_INDEX)
        if has_sip and (prefers_sip or not (terms[1] or terms[2])):
            projection, terms = "TAN", {}
        else:
            projection, cards, has_sip = "TPV", {}, False
            terms = {axis: {1: 1.0} | axis_terms for axis, axis_terms in terms.items()}
    cards |= {
        f"PV{axis}_{n}": value
        for axis, axis_terms in terms.items()
        for n, value in axis_terms.items()
    }
    return projection + "-SIP" * has_sip, cards | _read_tpd_cards(header)
