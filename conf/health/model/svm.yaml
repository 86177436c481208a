# @package _global_
model: svm
candidates: [svm]
