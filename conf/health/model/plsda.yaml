# @package _global_
model: plsda
candidates: [plsda]
