# @package _global_
experiment: rul
heads:
  network:
    _target_: skyvigil.health.training.lightning_modules.LifeNetwork
    scaling: standard
    features: [slow2, slow3, pls2, all]
    noise: [0.1, 0.03, 0.3]
    members: 4
    width: 48
    epochs: 12
    learning_rate: 0.01
  forest:
    _target_: skyvigil.health.training.lightning_modules.LifeForest
    scaling: standard
    features: [all, pls2]
    trees: 60
