# @package _global_
# Learn faults or remaining life from tables of telemetry, or else from the simulator.
defaults:
  - /run
  - table
  - model: auto
  - experiment: diagnosis
  - simulator
  - /training
  - /trainer: default
  - _self_

target: null  # column of labels; without one, only healthy operation is learned
healthy: null  # the label that means healthy, unless it is obvious, such as 0, false or nominal
labels: null  # table that holds the target column, if the telemetry does not
ignore: null  # columns to exclude, as [a,b]
group: null  # column that identifies each run, unit or pass
time: null  # column of times; it adds window features
windows: [4, 16, 64]  # their widths in rows, each a power of two
max_miss_rate: 0.01  # fraction of faulty rows that may get the verdict healthy
max_false_alarm_rate: 0.01  # fraction of healthy rows that may get the verdict faulty
min_separation: 0.9  # area under the ROC curve below which a fault is indistinct from healthy
max_life: null  # with experiment=rul, the cap on remaining life; by default about the shortest life
folds: null  # folds of cross-validation; by default 5, or 3 above 20,000 rows
max_rows: 200000  # rows that the heads learn from; the most frequent classes are subsampled first
scaling: null  # standard or rank; null chooses by cross-validation, as for the next five
features: null  # all, levels (no residuals) or instant (no windows)
n_components: null  # PLS components
C: null  # the SVM's cost of a row inside the margin
gamma: null  # the SVM's kernel width, times the number of features
kernel: null  # the SVM's kernel: rbf, linear or poly
