# @package _global_
experiment: diagnosis  # diagnosis, or rul for remaining useful life
# Each head's Lightning module and the values that cross-validation tries, starting from the first.
heads:
  plsda:
    _target_: skyvigil.health.training.lightning_modules.PLSDA
    scaling: [standard, rank]
    features: [all, levels]
    n_components: null
  svm:
    _target_: skyvigil.health.training.lightning_modules.SVM
    scaling: [standard, rank]
    features: [all, levels, instant]
    gamma: [1.0, 0.25, 4.0]
    C: [10.0, 1.0, 100.0]
    kernel: rbf
  pls_svm:
    _target_: skyvigil.health.training.lightning_modules.PLSSVM
    scaling: [standard, rank]
    features: [all, levels]
    gamma: [1.0, 0.25]
    C: [3.0, 30.0]
    kernel: rbf
    n_components: null
  deep_svm:
    _target_: skyvigil.health.training.lightning_modules.DeepSVM
    scaling: standard
    features: all
    noise: [0.5, 0.05]
    width: 256
    epochs: 15
    learning_rate: 0.005
  forest:
    _target_: skyvigil.health.training.lightning_modules.Forest
    scaling: [standard, rank]
    features: [all, levels, instant]
    breadth: [1.0, 3.0]
    trees: 300
  boosting:
    _target_: skyvigil.health.training.lightning_modules.Boosting
    scaling: standard
    features: [all, levels]
    leaves: [16, 6]
    trees: 160
