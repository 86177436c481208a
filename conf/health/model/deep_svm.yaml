# @package _global_
model: deep_svm
candidates: [deep_svm]
