import math

import pytest
import torch

from skyvigil.io.errors import UserError
from skyvigil.neo.data.reading import Frame, Sequence
from skyvigil.neo.data.truth import Truth, read_truth, write_truth

SEQUENCE = Sequence([Frame("=a.fits", 60000.5), Frame("b\udcff.fits", 60000.75)], torch.empty(0))


def test_written_truth_has_inert_text_and_empty_cells_for_nan(tmp_path):
    xy = torch.tensor([[[1.5, -2.0], [3.0, 4.0]], [[math.nan, math.nan], [5.0, 6.0]]])
    truth = Truth(["m", "n"], xy, xy[..., 0].isfinite(), {"snr": torch.tensor([7.0, math.nan])})
    write_truth(tmp_path / "truth.csv", truth, SEQUENCE)
    assert (tmp_path / "truth.csv").read_text().splitlines() == [
        "file,object,x,y,mjd,snr",
        "'=a.fits,m,1.5,-2.0,60000.5,7.0",
        "b?.fits,m,3.0,4.0,60000.75,7.0",
        "b?.fits,n,5.0,6.0,60000.75,",
    ]
    write_truth(tmp_path / "truth.csv", Truth([], xy[:0], xy[:0, :, 0]), SEQUENCE)
    assert (tmp_path / "truth.csv").read_text() == "file,object,x,y,mjd\n"


def test_missing_positions_are_skipped_and_conflicting_ones_refused(tmp_path):
    path, text = (
        tmp_path / "truth.csv",
        "file,object,x,y,snr\n=a.fits,m,1,2,NA\n=a.fits,n,NaN,NaN,\n",
    )
    path.write_text(text)
    truth = read_truth(path, SEQUENCE)
    assert truth.names == ["m"] and truth.xy[0, 0].tolist() == [1, 2] and not truth.properties
    path.write_text(text + "=a.fits,M,8,9,\n")
    with pytest.raises(UserError, match="two different positions"):
        read_truth(path, SEQUENCE)
