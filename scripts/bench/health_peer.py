"""Extra trees on rolling features, with the out-of-fold scores that a threshold needs."""

import sys
from pathlib import Path

import joblib
import numpy as np
import polars as pl
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.model_selection import GroupKFold, cross_val_predict


def features(table: pl.DataFrame) -> np.ndarray:
    x = (pl.selectors.numeric() - pl.selectors.by_name("run", "time")).as_expr()
    table = table.with_columns(pl.selectors.boolean().cast(pl.Float32))
    views = [x]
    for width in (4, 16, 64):
        views.append(x.rolling_mean(width, min_samples=1).over("run").name.suffix(f" mean {width}"))
    for width in (16, 64):
        views.append(x.rolling_std(width, min_samples=1).over("run").name.suffix(f" std {width}"))
    return table.select(views).cast(pl.Float32).fill_null(0).to_numpy(order="fortran")


if __name__ == "__main__":
    verb, source, stored = sys.argv[1:]
    table = pl.read_csv(source)
    x = features(table)
    if verb == "train":
        forest, y = ExtraTreesClassifier(100, n_jobs=-1), table["fault"].to_numpy()
        folds = GroupKFold(5 if len(y) <= 20_000 else 3)
        scores = cross_val_predict(
            forest, x, y, groups=table["run"], cv=folds, method="predict_proba"
        )
        healthy = list(forest.fit(x, y).classes_).index("nominal")
        joblib.dump((forest, np.quantile(scores[y != "nominal", healthy], 0.99)), stored)
    else:
        forest, _ = joblib.load(stored)
        pl.DataFrame({"label": list(forest.predict(x))}).write_csv(Path(stored).with_suffix(".csv"))
