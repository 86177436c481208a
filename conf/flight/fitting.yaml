# @package _global_
model: network  # network, mlp, arx or dummy
step_s: null  # prediction horizon of one step in seconds; by default 0.2, or a slower log's own period
members: 6  # networks in the ensemble, and folds of the validation
width: 112  # units in a hidden layer
depth: 2  # hidden layers
updates: null  # steps of the optimiser; by default from 150 to 2,800, by the amount of flight
batch_size: 224  # windows per member in each update
learning_rate: 0.01  # peak learning rate of the schedule
rollout_s: 2.0  # longest rollout in the loss
