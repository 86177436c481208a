import json

import pytest
import torch

from skyvigil.pol.metrics import SplidScores, WindowScores, compute_scores
from skyvigil.pol.nodes import AD, CK, EW, ID, IK, NK, NS, SS


def test_scores_match_official_scorer(run, real_data, tmp_path):
    case_directory = real_data / "pol/scorer_cases"
    cases = json.loads((case_directory / "expected.json").read_text())["cases"]
    assert len(cases) == 7
    for name, expected in cases.items():
        files = (
            f"labels={case_directory / name}/truth.csv",
            f"predictions={case_directory / name}/prediction.csv",
        )
        run("pol", "evaluate", *files, f"out={name}")
        actual = json.loads((tmp_path / name / "metrics.json").read_text())
        for key in expected.keys() - {"shows"}:
            assert actual[key] == pytest.approx(expected[key], abs=1e-9), (name, key)


def test_wrong_label_is_only_a_false_positive_and_batches_accumulate():
    truth = torch.tensor([[0, 0, EW, SS, CK], [0, 100, EW, ID, NK], [0, 300, NS, ID, NK]])
    predicted = torch.tensor([[0, 0, EW, SS, NK], [0, 106, EW, ID, NK], [0, 307, NS, ID, NK]])
    metric = SplidScores()
    for _ in range(2):
        metric.update(predicted, truth)
    scores = compute_scores(metric)
    assert (scores["tp"], scores["fp"], scores["fn"], scores["rmse"]) == (2, 4, 2, 6)
    assert scores["f2"] == pytest.approx(5 / 11)


def test_each_window_matches_one_node_and_ambiguous_windows_are_ignored():
    windows = [
        [0, 15, EW, AD, 0, 40, 0],
        [0, 20, EW, AD, 10, 60, 1],
        [0, 12, EW, AD, 10, 20, 1],
        [0, 90, EW, IK, 80, 99, 1],
        [1, 90, EW, ID, 80, 99, 0],
    ]
    steps = [0, 12, 30, 35, 38, 90]
    predicted = [[0, step, EW, AD if step else SS, NK] for step in steps]
    metric = WindowScores()
    metric.update(torch.tensor(predicted), torch.tensor(windows))
    assert [compute_scores(metric)[key] for key in ("tp", "fp", "fn")] == [2, 2, 1]
