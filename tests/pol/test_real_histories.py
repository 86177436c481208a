import json

import numpy as np
import pandas as pd
import pytest

from skyvigil import pol

FENGYUN = {"2D": "29640", "2E": "33463", "2F": "38049", "4A": "41882", "2H": "43491"}


def parse_days(column):
    return (
        pd.to_datetime(list(column), utc=True) - pd.Timestamp(0, tz="UTC")
    ).total_seconds().to_numpy() / 86400


def get_change_nodes(marked, object_id):
    rows = marked.nodes.rows(named=True)
    return [row for row in rows if row["ObjectID"] == object_id and row["Node"] != "SS"]


@pytest.fixture(scope="module")
def fengyun(real_data):
    return pol.predict(real_data / "pol/fengyun")


def test_geo2026_meets_f2_and_start_mode_bounds(run, real_data, tmp_path):
    data_directory = real_data / "pol"
    truth = (
        f"labels={data_directory}/geo2026_events.csv",
        f"objects={data_directory}/geo2026_objects.csv",
    )
    run("pol", "evaluate", data_directory / "geo2026", *truth, "out=o")
    scores = json.loads((tmp_path / "o/metrics.json").read_text())
    assert scores["f2"] >= 0.85 and scores["starts_right"] >= 0.92 * scores["starts"]
    objects = pd.read_csv(data_directory / "geo2026_objects.csv")
    electric = [
        data_directory / f"geo2026/{n}.tle" for n in objects.norad[objects.propulsion == "electric"]
    ]
    nodes = pol.predict(electric).nodes
    assert nodes.filter(nodes["Direction"] == "NS")["Type"].to_list() == ["EK"] * 3


def test_the_fengyuns_are_chemical_and_one_relocates(fengyun):
    east_west = fengyun.nodes.filter(fengyun.nodes["Direction"] == "EW")
    assert set(east_west["Type"]) == {"CK", "NK"}
    change_nodes = get_change_nodes(fengyun, FENGYUN["2E"])
    assert [(row["Direction"], row["Node"]) for row in change_nodes] == [("EW", "ID"), ("EW", "IK")]
    error_days = parse_days(row["Timestamp"] for row in change_nodes) - parse_days(
        ["2015-06-03", "2015-06-28"]
    )
    assert np.abs(error_days).max() < 2


def test_logged_burns_lie_near_windows(fengyun, real_data):
    log = pd.read_csv(real_data / "pol/fengyun_burns.csv")
    windows = fengyun.manoeuvres.partition_by("ObjectID", as_dict=True)
    is_detected, is_logged, lengths = [], [], []
    for name, number in FENGYUN.items():
        burns = parse_days(log.start_utc[log.sat == f"Fengyun-{name}"])
        start, end = (parse_days(windows[(number,)][key]) for key in ("Start", "End"))
        is_near = np.maximum(start[:, None] - burns, burns - end[:, None]) <= 3
        in_span = (end >= burns.min() - 3) & (start <= burns.max() + 3)
        is_detected += list(is_near.any(0))
        is_logged += list(is_near.any(1)[in_span])
        lengths += list((end - start)[in_span])
    assert np.mean(is_detected) >= 0.95 and np.mean(is_logged) >= 0.85 and np.median(lengths) < 3


@pytest.mark.parametrize(("degrees", "hours"), [(0, 0), (2.5, 0), (0, 50), (-1, -7)])
def test_splid_nodes_are_invariant_to_longitude_and_time_offsets(
    real_data, tmp_path, degrees, hours
):
    table = pd.read_csv(real_data / "pol/forms/16.csv")
    table["Longitude (deg)"] += degrees
    table["Timestamp"] = pd.to_datetime(table["Timestamp"]) + pd.Timedelta(hours=hours)
    table.to_csv(tmp_path / "16.csv", index=False)
    nodes, clean = (pol.predict(f / "16.csv").nodes for f in (tmp_path, real_data / "pol/forms"))
    assert nodes[:, 2:5].equals(clean[:, 2:5])
    # Another date puts the Sun and Moon elsewhere, which changes the features by a small amount.
    assert (nodes["TimeIndex"] - clean["TimeIndex"]).abs().max() <= (1 if hours else 0)
    assert nodes["Node"].to_list() == ["SS", "SS", "ID", "IK"]
    assert nodes["TimeIndex"][2:].to_list() == pytest.approx([1157, 1458], abs=12)


def test_predict_reads_spacetrack_csv_and_rejects_single_epoch_files(run, real_data):
    forms = real_data / "pol/forms"
    marked = pol.predict(forms / "spacetrack_history.csv")
    debris = [history.object_id for history in marked.collection.histories if "DEB" in history.name]
    assert len(marked.collection.histories) == 28 and len(debris) > 7
    assert not [node for object_id in debris for node in get_change_nodes(marked, object_id)]
    for name in ("celestrak.3le", "celestrak_omm.json"):
        assert "a history is needed" in run("pol", "predict", forms / name, code=2)
