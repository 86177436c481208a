# @package _global_
model: pls_svm
candidates: [pls_svm]
