"""`neo evaluate`: score both methods against ground truth with a Lightning trainer."""

from pathlib import Path

from hydra.utils import instantiate

from skyvigil.engine.checkpoint import is_export
from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Choice, Number, Settings, validate_options
from skyvigil.engine.trainers import (
    SINGLE_PROCESS_OPTIONS,
    build_trainer,
    suppress_lightning_messages,
)
from skyvigil.io.errors import UserError
from skyvigil.io.output import Outcome, write_json
from skyvigil.neo.data.reading import read_sequence
from skyvigil.neo.data.truth import read_truth
from skyvigil.neo.detectors import build_detector, load_or_build_detector
from skyvigil.neo.reporting.charts import create_completeness_chart, write_study
from skyvigil.neo.simulation import sequences
from skyvigil.neo.simulation.scenarios import check_simulator, simulator_settings
from skyvigil.neo.studies import trade_studies
from skyvigil.neo.studies.stages import run_stages_study
from skyvigil.neo.training.lightning_modules import Case, Cases
from skyvigil.reports.pages import write_page

_RULES: dict[str, Number | Choice] = {
    "match_px": Number(0.01, 1000),
    "sequences": Number(1, 1e6, whole=True),
    "baselines": Choice(),
    "telescopes": Number(15, 1e5, whole=True),
}
_LIST_KEYS = ("radii_m", "distances_au", "apertures_m", "default_thresholds", "classic_thresholds")
_STUDIES = {
    "stages": run_stages_study,
    "rajan": trade_studies.run_rajan_study,
    "reach": trade_studies.run_reach_study,
    "threshold": trade_studies.run_threshold_study,
}


def _build_cases(paths: list[Path], settings: Settings) -> tuple[Cases, str]:
    """Return the sequences to score, and a description of their source."""
    if not paths:
        if settings["labels"]:
            raise UserError(
                f"labels={settings['labels']} needs the frames that it describes. Pass their "
                "directory."
            )

        def simulate_case(index: int) -> Case:
            # Training counts its sequences up from far below these seeds.
            seed = (settings["seed"] * 1_000_003 + 2**31 + index) % 2**32
            simulation = sequences.simulate(**simulator_settings(settings) | {"seed": seed})
            return simulation.sequence, simulation.truth

        return Cases(
            simulate_case, settings["sequences"]
        ), f"{settings['sequences']} simulated sequences"
    sequence = read_sequence(paths, settings)
    input_directory = paths[0] if paths[0].is_dir() else paths[0].parent
    labels = Path(settings["labels"] or input_directory / "truth.csv").expanduser()
    if not labels.is_file():
        raise UserError(
            f"{labels} does not exist. Give labels=FILE, with the columns file, object, x and y."
        )
    truth = read_truth(labels, sequence)
    nights = sequence.find_nights()

    def select_night(index: int) -> Case:
        return sequence.select_frames(nights[index]), truth.select_frames(nights[index])

    source = f"{sum(map(len, nights))} frames of {input_directory.resolve().name}"
    if len(nights) > 1:
        source += f", in {len(nights)} nights that are scored separately"
    return Cases(select_night, len(nights)), source


def _run_study(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    name = settings["experiment"]
    for key in _LIST_KEYS:
        if not isinstance(settings[key], list) or not settings[key]:
            raise UserError(f"{key}={settings[key]} must be a list, such as [1,2].")
        for value in settings[key]:
            Number(1e-5, 1e6).check(key, value)
    check_simulator(settings)
    validate_options(settings, {"movers": Number(1, whole=True), "classic_sigma": Number(0.1, 1e6)})
    if name == "vetting":
        scores, sections = trade_studies.run_vetting_study(settings, paths)
    elif paths or (settings["aperture_m"] is None and name != "stages"):
        raise UserError(
            f"experiment={name} takes no frames, and simulates a telescope with aperture_m=."
        )
    else:
        scores, sections = _STUDIES[name](settings)
    source = "movers injected into real frames" if paths else "simulated sequences"
    write_json(output_directory / "metrics.json", {"source": source, **scores})
    write_study(output_directory / "report.html", f"The {name} study, on {source}", sections)
    return Outcome([f"{section['title']}. {section['text']}" for section in sections])


def evaluate(paths: list[Path], settings: Settings, output_directory: Path) -> Outcome:
    validate_options(settings, _RULES)
    if settings["experiment"] not in ("none", "depth"):
        return _run_study(paths, settings, output_directory)
    device = choose_device(settings["device"])
    scored_name = "export" if is_export(Path(settings["checkpoint"] or "")) else settings["method"]
    detectors = {scored_name: load_or_build_detector(settings, device)}
    for method in ("default", "classic"):
        if method != scored_name and settings["baselines"]:
            detectors[method] = build_detector(method=method, align=settings["align"])
    cases, source = _build_cases(paths, settings)
    module = instantiate(settings["module"], _partial_=True)(detectors)
    with suppress_lightning_messages():
        build_trainer(settings, device, **SINGLE_PROCESS_OPTIONS).test(
            module, cases.create_loader(), verbose=False
        )
    scores = module.compute_results()
    curves = {name: score["by_snr"] for name, score in scores.items() if score["by_snr"]}
    write_json(
        output_directory / "metrics.json", {"source": source, "scored": scored_name, **scores}
    )
    page = {
        "source": source,
        "scores": scores,
        "curve": create_completeness_chart(curves) if curves else None,
        "movers": module.movers,
        "match_px": settings["match_px"],
    }
    write_page(output_directory / "report.html", "skyvigil.neo.reporting", "evaluate.html", **page)
    lines = [f"On {source}:"]
    for name, score in scores.items():
        line = f"  {name}: {score['found']} of {score['movers']} movers, "
        line += f"{score['false_tracklets']:,} false tracklets"
        if score["median_error_px"] is not None:
            line += f", median error {score['median_error_px']:.2f} px"
        if half_snr := curves.get(name, {}).get("half_at_snr"):
            line += f", half found at an SNR of {half_snr:.2f}"
        lines.append(
            line + " (stopped at its limit on tracks or pairs)" * bool(score["incomplete_searches"])
        )
    return Outcome(lines, scores[scored_name]["completeness"])
