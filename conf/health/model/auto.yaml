# @package _global_
model: auto  # plsda, svm, pls_svm, deep_svm, forest or boosting; auto blends the best by cross-validation
candidates: [plsda, svm, pls_svm, deep_svm, forest, boosting]  # the heads that auto tries
