# @package _global_
model: network  # network, or svm for the classifier of Rajan et al.
sequences: 500  # sequences to learn from; the network takes a step after each
diverse: true  # draw each sequence's length, movers and artefacts at random
